"""Running nft, or iptables and ipset, on a device."""

import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

from agentsvc_drivers.errors import Refused, Unusable, one_line
from agentsvc_drivers.shell import Coprocess, Shell
from agentsvc_drivers.threads import compute
from agentsvc_policies.linux.iptables import Iptables
from agentsvc_policies.linux.nftables import Nftables
from agentsvc_policies.linux.steps import Batch, DeleteElements, Dialect, Listing

# Past these sizes, starting a process is faster than the running one's line editor. After a deletion,
# an nft process waits tens of milliseconds for the kernel before it ends.
_MOST_TYPED_BYTES, _MOST_TYPED_DELETION_BYTES = 5000, 64_000
SLOWEST_ENTRIES_A_SECOND = 5000  # far below what any device manages; sets how long a large job may take

_MOST_A_GET = 100  # elements; from about 250, nft 1.0.6 overruns its netlink buffer, and then crashes
_MOST_GETS_A_LINE = 20
_MOST_MISSES = 30  # each element that must be absent takes a `get` of its own
_MISSING = "No such file"
_NFT_TRIAL = "nft --check --file -"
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
            raise _refusal(commands[0].split()[0], output, lines or ())
        return output


class NftTools(Tools[Nftables]):
    programs: ClassVar = {"nft": "nftables", "env": "coreutils"}
    listing_cost = 400
    probe = "nft --terse list ruleset arp"

    # Before most commands nft fetches every element of every set, which takes seconds beside a long
    # list. On a line that also has a terse `list ruleset` it leaves them out; the arp family prints least.
    _QUICKLY = "list ruleset arp; "

    def _coprocess(self) -> Coprocess:
        options = "--terse --handle --numeric --interactive"
        # Or it writes a history, and under sudo complains of the terminal in the middle of a reply.
        nft = f"env HOME=/nonexistent TERM=dumb {shlex.quote(self._paths['nft'])} {options}"
        return Coprocess(self._shell, self._command(nft), "describe meta mark", "datatype mark (packet mark)")

    def _typed(self, batch: Batch, size: int) -> list[str] | None:
        only_adds = size > _MOST_TYPED_BYTES and all(
            line.startswith(("add", "insert")) for line in batch.lines
        )
        return None if only_adds or size > _MOST_TYPED_DELETION_BYTES else ["; ".join(batch.lines)]

    def _check_typed(self, batch: Batch, outputs: Sequence[str]) -> None:
        if "Error" in (output := outputs[0]):
            cause, _, marks, *_ = *output[output.index("Error") :].splitlines(), "", ""
            ends = accumulate(len(line) + 2 for line in batch.lines)
            line = next(
                (line for line, end in zip(batch.lines, ends, strict=True) if end > marks.find("^")), ""
            )
            raise Refused(f"nft refused `{one_line(line, 200)}`: {one_line(cause)}")

    async def listing(self, dialect: Nftables, previous: Listing | None = None) -> Listing:
        [output] = await self._running.ask([f"{self._QUICKLY}list table {dialect.table}"])
        if output.startswith("Error") and _MISSING not in output:
            raise _refusal("nft", output, ())
        return await compute(len(output) // 100, lambda: dialect.parse_listing(output))

    async def elements(
        self, dialect: Nftables, names: Collection[str], weight: int, give_up: bool = False
    ) -> dict[str, set[str]]:
        commands = [f"nft --numeric list set {dialect.table} {name}" for name in names]
        if len(names) > 20:
            commands = [f"nft --numeric list table {dialect.table}"]
        output = await self._run(commands, weight=weight, give_up=give_up)
        return await compute(len(output) // 100, lambda: dialect.parse_elements(output))

    async def expect_filled(
        self, dialect: Nftables, name: str, chunks: Iterable[list[str]], count: int
    ) -> None:
        """A trial deletion, since the time of a listing grows with the square of its length."""
        for chunk in chunks:
            [batch] = dialect.batches([DeleteElements(name, chunk)], Listing())
            try:
                await self._run([_NFT_TRIAL], batch.lines, len(chunk))
            except Refused:
                raise Refused(
                    f"read-back failed: the set {name} lacks one of {one_line(','.join(chunk), 100)}"
                ) from None

    async def unmet(
        self, dialect: Nftables, expectations: Sequence[Expectation], after: Batch | None = None
    ) -> dict[str, str]:
        if after:
            await self.load(after)
        lookups = []
        for name, present, absent in expectations:
            lookups += [(name, some, True) for some in _groups(present)]
            if len(absent) <= _MOST_MISSES or not await self._could_create(dialect, name, absent):
                lookups += [(name, element, False) for element in absent]
        outputs = await self._running.ask([self._QUICKLY + _get(dialect, *each[:2]) for each in lookups])
        faults: dict[str, str] = {}
        for (name, some, is_wanted), output in zip(lookups, outputs, strict=True):
            if is_wanted and "Error" in output:
                faults.setdefault(name, f"lacks {'one of ' if ',' in some else ''}{one_line(some, 100)}")
            elif not is_wanted and _MISSING not in output:
                faults.setdefault(name, f"still has {some}")
        return faults

    async def read_back(
        self,
        dialect: Nftables,
        expectations: Sequence[Expectation],
        previous: Listing | None,
        after: Batch | None,
    ) -> tuple[dict[str, str], Listing]:
        """All that should work goes on one line, since nft fetches the rules anew for each.

        An error is looked into step by step.
        """
        gets = [_get(dialect, name, some) for name, present, _ in expectations for some in _groups(present)]
        misses = [_get(dialect, name, element) for name, _, absent in expectations for element in absent]
        if len(gets) <= _MOST_GETS_A_LINE and len(misses) <= _MOST_MISSES:
            lines = ["; ".join([*gets, f"list table {dialect.table}"]), *misses]
            output, *missed = await self._ask([self._QUICKLY + line for line in lines], after)
            *answers, listed = output.split(start := f"table {dialect.table} {{")
            if "Error" not in output and len(answers) == len(gets) + 1 and all(_MISSING in m for m in missed):
                return {}, await compute(len(listed) // 100, lambda: dialect.parse_listing(start + listed))
            after = None
        return await super().read_back(dialect, expectations, previous, after)

    async def _could_create(self, dialect: Nftables, name: str, elements: Collection[str]) -> bool:
        """A trial that changes nothing, and fails if the set has any of them."""
        line = f"create element {dialect.table} {name} {{ {','.join(elements)} }}"
        try:
            await self._run([_NFT_TRIAL], [line], len(elements))
        except Refused:
            return False
        return True


class IptablesTools(Tools[Iptables]):
    programs: ClassVar = {
        **dict.fromkeys(
            ("iptables-save", "iptables-restore", "ip6tables-save", "ip6tables-restore"), "iptables"
        ),
        "ipset": "ipset",
        "stdbuf": "coreutils",
    }
    listing_cost = 40
    probe = "ipset list -name"

    def _coprocess(self) -> Coprocess:
        ipset = self._command(f"stdbuf -oL {shlex.quote(self._paths['ipset'])} -")
        return Coprocess(self._shell, ipset, "version", "protocol version")

    def _typed(self, batch: Batch, size: int) -> list[str] | None:
        return batch.lines if batch.tool == "ipset" and size <= _MOST_TYPED_BYTES else None

    def _check_typed(self, batch: Batch, outputs: Sequence[str]) -> None:
        for line, output in zip(batch.lines, outputs, strict=True):
            if output.strip():
                raise Refused(f"ipset refused `{line}`: {one_line(output)}")

    async def listing(self, dialect: Iptables, previous: Listing | None = None) -> Listing:
        save = f"{dialect.tool}-save --counters"
        if previous is None:
            output = await self._run([save, "ipset list -name"])
        else:  # the other tables can be long, and hold nothing of ours until something is rejected
            output = await self._run([save if "refuse" in previous.chains else f"{save} --table mangle"])
        listing = await compute(len(output) // 100, lambda: dialect.parse_listing(output))
        listing.sets = previous.sets if previous else listing.sets
        return listing

    async def elements(
        self, dialect: Iptables, names: Collection[str], weight: int, give_up: bool = False
    ) -> dict[str, set[str]]:
        output = await self._run([f"ipset save {name}" for name in names], weight=weight, give_up=give_up)
        return await compute(len(output) // 100, lambda: dialect.parse_elements(output))

    async def expect_filled(
        self, dialect: Iptables, name: str, chunks: Iterable[list[str]], count: int
    ) -> None:
        output = await self._run([f"ipset save {name}"], weight=count)

        def differs() -> bool:
            """By a sum of hashes, which needs no second copy of a long list."""
            found = [sum(map(hash, some)) for some in dialect.elements_in(output)]
            return (output.count("\nadd "), sum(found)) != (
                count,
                sum(sum(map(hash, some)) for some in chunks),
            )

        if await compute(count // 10, differs):
            raise Refused(f"read-back failed: the set {name} is not as it was sent")

    async def unmet(
        self, dialect: Iptables, expectations: Sequence[Expectation], after: Batch | None = None
    ) -> dict[str, str]:
        lookups = [
            (name, element, is_wanted)
            for name, present, absent in expectations
            for elements, is_wanted in ((present, True), (absent, False))
            for element in elements
        ]
        outputs = await self._ask([f"test {name} {element}" for name, element, _ in lookups], after)
        faults: dict[str, str] = {}
        for (name, element, is_wanted), output in zip(lookups, outputs, strict=True):
            if (" is in set " if is_wanted else " is NOT in set ") not in output:
                faults.setdefault(name, f"{'lacks' if is_wanted else 'still has'} {element}")
        return faults


def _groups(elements: Collection[str]) -> list[str]:
    listed = list(elements)
    return [",".join(listed[n : n + _MOST_A_GET]) for n in range(0, len(listed), _MOST_A_GET)]


def _get(dialect: Nftables, name: str, elements: str) -> str:
    return f"get element {dialect.table} {name} {{ {elements} }}"


def _refusal(program: str, output: str, lines: Sequence[str]) -> Refused:
    """Name the refused line where the tool gives only its number."""
    number = re.search(r"line:? (\d+)", output[:1000])
    line = (
        f" `{one_line(lines[int(number[1]) - 1], 200)}`"
        if number and 0 < int(number[1]) <= len(lines)
        else ""
    )
    return Refused(f"{program} refused{line}: {one_line(output[:2000].replace('^', ''))}")
