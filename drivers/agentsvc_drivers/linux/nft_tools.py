"""Running nft on a device."""

import shlex
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate
from typing import ClassVar

from agentsvc_drivers.errors import Refused, one_line
from agentsvc_drivers.linux.tools import MOST_TYPED_BYTES, Expectation, Tools, refusal
from agentsvc_drivers.shell import Coprocess
from agentsvc_drivers.threads import compute
from agentsvc_policies.linux.nftables import Nftables
from agentsvc_policies.linux.steps import Batch, DeleteElements, Listing

_MOST_TYPED_DELETION_BYTES = 64_000  # after a deletion, a process waits tens of milliseconds before it ends
_MOST_A_GET = 100  # elements; from about 250, nft 1.0.6 overruns its netlink buffer, and then crashes
_MOST_GETS_A_LINE = 20
_MOST_MISSES = 30  # each element that must be absent takes a `get` of its own
_MISSING = "No such file"
_NFT_TRIAL = "nft --check --file -"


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
        only_adds = size > MOST_TYPED_BYTES and all(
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
            raise refusal("nft", output, ())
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


def _groups(elements: Collection[str]) -> list[str]:
    listed = list(elements)
    return [",".join(listed[n : n + _MOST_A_GET]) for n in range(0, len(listed), _MOST_A_GET)]


def _get(dialect: Nftables, name: str, elements: str) -> str:
    return f"get element {dialect.table} {name} {{ {elements} }}"
