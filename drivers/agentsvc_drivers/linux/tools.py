"""What a Linux device's firewall tools must do, and how they are run."""

import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

from agentsvc_drivers.errors import Refused, Unusable, one_line
from agentsvc_drivers.shell import Coprocess, Shell
from agentsvc_policies.linux.steps import Batch, Dialect, Listing

MOST_TYPED_BYTES = 5000  # past this, starting a process is faster than the running one's line editor
SLOWEST_ENTRIES_A_SECOND = 5000  # far below what any device manages; sets how long a large job may take

_LOADERS = {"nft": "nft --file -", "ipset": "ipset restore"}

D = TypeVar("D", bound=Dialect)


class Expectation(NamedTuple):
    """Elements that a set must have, and must not have."""

    name: str
    present: Collection[str]
    absent: Collection[str]


class Tools(ABC, Generic[D]):
    programs: ClassVar[dict[str, str]]  # each with the package that it comes in
    listing_cost: ClassVar[int]  # starting a listing costs as much as looking up this many elements
    probe: ClassVar[str]  # a harmless command that needs the same privilege as a change

    def __init__(self, shell: Shell, sudo: bool, paths: dict[str, str]) -> None:
        self._shell, self._paths = shell, paths
        self._sudo = "sudo -n " if sudo else ""
        self._running = self._coprocess()

    @classmethod
    async def open(cls, shell: Shell, sudo: bool) -> Self:
        found = await shell.run("; ".join(f"command -v {program} || echo" for program in cls.programs))
        paths = dict(zip(cls.programs, found.output.splitlines(), strict=True))
        for program, package in cls.programs.items():
            if not paths[program]:
                raise Unusable(f"{program} is not installed on the device; it comes in the package {package}")
        tools = cls(shell, sudo, paths)
        status, output = await shell.run(tools._command(cls.probe))
        if status:
            advice = "it must work without a password" if sudo else "log in as root, or set `sudo: true`"
            raise Unusable(
                f"`{tools._sudo}{cls.probe}` fails on the device ({one_line(output, 120)}); {advice}"
            )
        return tools

    async def version(self) -> str:
        program = next(iter(self.programs))
        return one_line((await self._shell.run(f"{shlex.quote(self._paths[program])} --version")).output)

    async def load(self, batch: Batch, questions: Sequence[str] = ()) -> list[str]:
        """Then ask the running tool the `questions`: after a short batch, in the same round trip."""
        size = sum(map(len, batch.lines))
        if typed := self._typed(batch, size):
            outputs = await self._running.ask([*typed, *questions])
            self._check_typed(batch, outputs[: len(typed)])
            return outputs[len(typed) :]
        await self._run([_LOADERS.get(batch.tool, batch.tool)], batch.lines, size // 10)
        return await self._running.ask(questions)

    @abstractmethod
    async def listing(self, dialect: D, previous: Listing | None = None) -> Listing:
        """With `previous`, a quicker look, which may take the names of the sets from there."""

    @abstractmethod
    async def elements(
        self, dialect: D, names: Collection[str], weight: int, give_up: bool = False
    ) -> dict[str, set[str]]:
        """List whole sets, of about `weight` elements in all. With `give_up`, a slow listing is Refused."""

    @abstractmethod
    async def expect_filled(self, dialect: D, name: str, chunks: Iterable[list[str]], count: int) -> None:
        """Raise Refused unless a set that we have just made has these `count` elements."""

    def script(self, batches: Sequence[Batch]) -> list[str]:
        """A shell script that loads each batch, whatever became of the one before."""
        return [
            line
            for batch in batches
            for line in (
                f"{self._command(_LOADERS.get(batch.tool, batch.tool))} <<'END'",
                *batch.lines,
                "END",
            )
        ]

    @abstractmethod
    async def unmet(
        self, dialect: D, expectations: Sequence[Expectation], after: Batch | None = None
    ) -> dict[str, str]:
        """Load `after`, look up single elements, and describe for each set one that is not as expected."""

    async def read_back(
        self, dialect: D, expectations: Sequence[Expectation], previous: Listing | None, after: Batch | None
    ) -> tuple[dict[str, str], Listing]:
        """What is `unmet`, and the listing."""
        return await self.unmet(dialect, expectations, after), await self.listing(dialect, previous)

    @abstractmethod
    def _coprocess(self) -> Coprocess: ...

    @abstractmethod
    def _typed(self, batch: Batch, size: int) -> list[str] | None:
        """The batch as lines for the running tool, unless a new process suits it better."""

    @abstractmethod
    def _check_typed(self, batch: Batch, outputs: Sequence[str]) -> None: ...

    async def _ask(self, questions: Sequence[str], after: Batch | None) -> list[str]:
        return await (self.load(after, questions) if after else self._running.ask(questions))

    def _command(self, command: str) -> str:
        """With the program's full path, since sudo may have a PATH without it."""
        program, _, arguments = command.partition(" ")
        return f"{self._sudo}{shlex.quote(self._paths[program])} {arguments}"

    async def _run(
        self,
        commands: Sequence[str],
        lines: Sequence[str] | None = None,
        weight: int = 0,
        give_up: bool = False,
    ) -> str:
        limit = f"timeout {2 + weight // (4 * SLOWEST_ENTRIES_A_SECOND)} " if give_up else ""
        command = " && ".join(limit + self._command(each) for each in commands)
        status, output = await self._shell.run(command, lines, weight / SLOWEST_ENTRIES_A_SECOND)
        if status:
            raise refusal(commands[0].split()[0], output, lines or ())
        return output


def refusal(program: str, output: str, lines: Sequence[str]) -> Refused:
    """Name the refused line where the tool gives only its number."""
    number = re.search(r"line:? (\d+)", output[:1000])
    line = (
        f" `{one_line(lines[int(number[1]) - 1], 200)}`"
        if number and 0 < int(number[1]) <= len(lines)
        else ""
    )
    return Refused(f"{program} refused{line}: {one_line(output[:2000].replace('^', ''))}")
