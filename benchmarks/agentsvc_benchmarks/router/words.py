"""Reading a command line as IOS does: abbreviated keywords, help, and errors that point at a column."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Generic, NoReturn, TypeVar

T = TypeVar("T")


class Rejected(Exception):
    """A line that does not parse. `code` is its PARSE_ERROR in a commandset reply."""

    code: int

    def __init__(self, line: str, column: int) -> None:
        self.line, self.column = line, column

    def text(self, prompt: str) -> str:
        return {
            Ambiguous: f'% Ambiguous command:  "{self.line.strip()}"\n',
            Invalid: " " * (len(prompt) + self.column) + "^\n% Invalid input detected at '^' marker.\n\n",
            Incomplete: "% Incomplete command.\n\n",
        }[type(self)]


class Ambiguous(Rejected):
    code = 1


class Invalid(Rejected):
    code = 2


class Incomplete(Rejected):
    code = 3


class Help(Exception):
    """Parsing reached the `?`. The argument is what could stand there."""


class Words:
    """A cursor over a line. Commands call `end` or `rest` before they act, so `?` never runs one."""

    def __init__(self, line: str, asking: bool = False) -> None:
        self.line = line + "?" if asking else line
        self.at = 0
        self._words = self.line.split()
        self._asked = len(self._words) - 1 if asking else -1
        self._offered: list[str] = []

    def peek(self) -> str:
        return self._words[self.at] if self.at < len(self._words) else ""

    def maybe(self, keywords: Collection[str]) -> str | None:
        """Take the next word if it is one of the keywords, or the start of just one."""
        word = self.peek().lower()
        if self.at == self._asked:
            self._offered += keywords
            return None
        if not word:
            return None
        if word not in keywords:
            found = [keyword for keyword in keywords if keyword.startswith(word)]
            if not found:
                return None
            if len(found) > 1:
                raise Ambiguous(self.line, self._column())
            word = found[0]
        self.at += 1
        return word

    def choose(self, keywords: Collection[str]) -> str:
        return self.maybe(keywords) or self.fail(keywords=keywords)

    def maybe_number(self, low: int, high: int) -> int | None:
        word = self.peek()
        if self.at == self._asked:
            self._offered.append(f"<{low}-{high}>")
        if not (word.isascii() and word.isdigit()):
            return None
        if len(word) > 10 or not low <= int(word) <= high:
            self.fail()
        self.at += 1
        return int(word)

    def number(self, low: int, high: int) -> int:
        number = self.maybe_number(low, high)
        return self.fail() if number is None else number

    def value(self, label: str, convert: Callable[[str], T]) -> T:
        if not self.peek() or self.at == self._asked:
            self.fail(label)
        try:
            value = convert(self.peek())
        except (ValueError, OSError):
            self.fail()
        self.at += 1
        return value

    def word(self) -> str:
        return self.value("WORD", str)

    def rest(self) -> str:
        """All that is left, with its own spacing."""
        if self._asked >= 0:
            self.at = self._asked
            self.fail("LINE")
        text, self.at = self.line[self._column() :], len(self._words)
        return text

    def end(self) -> None:
        if self.peek():
            self.fail("<cr>")

    def fail(self, label: str = "", keywords: Iterable[str] = ()) -> NoReturn:
        word = self.peek().lower()
        if self.at == self._asked:
            raise Help(self._help(word[:-1], label))
        if not word:
            raise Incomplete(self.line, len(self.line))
        matched = max(
            (n for each in keywords for n in range(len(each) + 1) if word[:n] == each[:n]), default=0
        )
        raise Invalid(self.line, self._column() + matched)

    def _help(self, start: str, label: str) -> str:
        found = sorted(word for word in set(self._offered) - {"emulator"} if word.startswith(start))
        if not start or label in ("LINE", "WORD"):
            return "".join(f"  {word}\n" for word in (*found, label) if word) + "\n"
        return "  ".join(found) + "\n\n" if found else "% Unrecognized command\n"

    def _column(self) -> int:
        starts = [match.start() for match in re.finditer(r"\S+", self.line)]
        return [*starts, len(self.line)][self.at]


class Grammar(Generic[T]):
    """Finds a command by its leading keywords, and leaves the rest of the line to it."""

    def __init__(self, commands: Mapping[str, T]) -> None:
        self._own = commands.get("")
        groups: dict[str, dict[str, T]] = {}
        for keywords, command in commands.items():
            if keywords:
                first, _, others = keywords.partition(" ")
                groups.setdefault(first, {})[others] = command
        self._next = {first: Grammar(group) for first, group in groups.items()}

    def find(self, words: Words) -> T:
        if keyword := words.maybe(self._next):
            return self._next[keyword].find(words)
        return words.fail(keywords=self._next) if self._own is None else self._own
