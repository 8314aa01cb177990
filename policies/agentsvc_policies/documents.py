"""Reading JSON and YAML documents, and pointing errors at their lines."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from agentsvc_policies.errors import InputError, Path, Problem, quoted

MAX_BYTES = 64 * 2**20
MAX_NESTING = 20
MAX_ALIASED_VALUES = 2_000_000
MAX_PROBLEMS = 10

_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_HINTS = {
    "cannot start any token": " (a tab in the indentation, or text that starts with ` @ or %)",
    "mapping values are not allowed": " (quote a value that ends in a colon; look above for stray text)",
}
_CAUSES = {
    "extra_forbidden": "unknown key",
    "missing": "is required",
    "too_short": "must not be empty",
    "dict_type": "must be a mapping of keys to values",
    "model_type": "must be a mapping of keys to values",
}

T = TypeVar("T")


def load(raw: bytes) -> Any:
    """The data in a JSON or YAML document. YAML scalars stay text, so `22:22` and `no` survive."""
    if len(raw) > MAX_BYTES:
        raise InputError(Problem(f"the document is larger than {MAX_BYTES >> 20} MiB"))
    with suppress(ValueError, RecursionError):  # JSON is YAML, whose reader says what is wrong and where
        return json.loads(raw, object_pairs_hook=_without_duplicates)
    return _YamlReader(raw).document()


def validate(schema: TypeAdapter[T], data: Any, context: Any = None) -> T:
    """`data` in the shape of `schema`. Keys may be written in any letter case."""
    if data is None:
        raise InputError(Problem("the document is empty"))
    while True:
        try:
            return schema.validate_python(data, context=context)
        except ValidationError as failure:
            errors = failure.errors(include_url=False)
        if not sum(_lower_key(data, e["loc"]) for e in errors if e["type"] == "extra_forbidden"):
            problems = {_path_in(data, e): cause(e) for e in reversed(errors[: MAX_PROBLEMS * 3])}
            deepest = [p for p in reversed(problems) if not any(q[: len(p)] == p != q for q in problems)]
            raise InputError(*(Problem(problems[path], path) for path in deepest[:MAX_PROBLEMS]))


def with_lines(error: InputError, raw: bytes) -> InputError:
    """The same problems, each with the line of `raw` where its field stands."""
    paths = {p.path for p in error.problems if p.line is None and p.path}
    if not paths:
        return error
    reader = _YamlReader(raw, {_folded(p[:n]) for p in paths for n in range(len(p) + 1)})
    with suppress(InputError):
        reader.document()
    return InputError(*(p._replace(line=p.line or reader.line_of(p.path)) for p in error.problems))


@contextmanager
def located_in(raw: bytes) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise with_lines(error, raw) from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise ValueError("duplicate key")
    return mapping


def _lower_key(data: Any, path: Path) -> bool:
    *parents, key = path
    try:
        for step in parents:
            data = data[step]
        if str(key).lower() in data:
            return False
        data[str(key).lower()] = data.pop(key)
    except KeyError:  # reached twice through an alias, and already renamed
        return False
    return True


def _path_in(data: Any, error: ErrorDetails) -> Path:
    """The error's location without the names of union branches that pydantic puts into it."""
    path: list[str | int] = []
    for step in error["loc"]:
        if (isinstance(data, dict) and step in data) or (isinstance(data, list) and isinstance(step, int)):
            data = data[step]  # type: ignore[index]
            path.append(step)
    return (*path, error["loc"][-1]) if error["type"] == "missing" else tuple(path)


def cause(error: ErrorDetails) -> str:
    """What pydantic found wrong, in our words."""
    if error["type"] != "extra_forbidden" and error["input"] is None:
        return "has no value; give one, or leave the key out"
    if error["input"] == [] and error["type"] != "extra_forbidden":
        return "must not be an empty list"
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return _CAUSES.get(error["type"], message.replace("String should", "must"))


def _folded(path: Path) -> Path:
    return tuple(step.lower() if isinstance(step, str) else step for step in path)


class _YamlReader:
    """Builds data from parser events, so that nesting and aliases are bounded as they are read."""

    def __init__(self, raw: bytes, watched: set[Path] | None = None) -> None:
        self._events = yaml.parse(raw, Loader=yaml.CBaseLoader)
        self._raw, self._watched = raw, watched
        self._lines: dict[Path, int] = {}
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._values = self._aliased = 0

    def line_of(self, path: Path) -> int | None:
        """The line of a watched path, or else of the nearest thing that contains it."""
        nearest = (self._lines.get(_folded(path[:n])) for n in range(len(path), 0, -1))
        return next(filter(None, nearest), None)

    def document(self) -> Any:
        data = None
        try:
            for event in self._events:
                if isinstance(event, yaml.NodeEvent):
                    if (found := self._value(event, ())) is not None and data is not None:
                        raise _error(event, "a second document starts here; send one at a time")
                    data = data if found is None else found
        except yaml.MarkedYAMLError as error:
            mark = error.context_mark if "could not find" in str(error.problem) else error.problem_mark
            reason = " ".join(filter(None, ("not valid JSON or YAML:", error.problem, error.context)))
            reason += next((hint for text, hint in _HINTS.items() if text in reason), "")
            raise InputError(Problem(reason, line=mark.line + 1 if mark else None)) from None
        except yaml.reader.ReaderError as error:
            line = self._raw.count(b"\n", 0, error.position) + 1
            raise InputError(Problem(f"not UTF-8 text: {error.reason}", line=line)) from None
        return data

    def _watch(self, event: Any, path: Path) -> None:
        if self._watched and _folded(path) in self._watched:
            self._lines.setdefault(_folded(path), event.start_mark.line + 1)

    def _value(self, event: Any, path: Path) -> Any:
        self._watch(event, path)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        if event.tag and not event.tag.startswith("tag:yaml.org"):
            raise _error(event, "'!' starts a YAML tag; put text in quotes, and use *_except to exclude")
        first = self._values
        self._values += 1
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = None if not event.style and event.value in _NULLS else event.value
        elif len(path) >= MAX_NESTING:
            raise _error(event, f"nested deeper than {MAX_NESTING} levels")
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, (*path, index)) for index, item in enumerate(self._members())]
        else:
            value = self._mapping(path)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - first
        return value

    def _members(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise _error(event, f"the alias *{event.anchor} has no anchor before it")
        value, size = self._anchors[event.anchor]
        self._values += size
        self._aliased += size
        if self._aliased > MAX_ALIASED_VALUES:
            raise _error(event, f"aliases expand to more than {MAX_ALIASED_VALUES:,} values")
        return value

    def _mapping(self, path: Path) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key in self._members():
            if not isinstance(key, yaml.ScalarEvent):
                raise _error(key, "a key must be plain text")
            if key.value in mapping:
                raise _error(key, f"the key {quoted(key.value)} appears twice", path)
            self._watch(key, (*path, key.value))
            mapping[key.value] = self._value(next(self._events), (*path, key.value))
        return {**mapping.pop("<<"), **mapping} if isinstance(mapping.get("<<"), dict) else mapping


def _error(event: Any, cause: str, path: Path = ()) -> InputError:
    return InputError(Problem(cause, path, event.start_mark.line + 1))
