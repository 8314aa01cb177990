"""Running iptables and ipset on a device."""

import shlex
from collections.abc import Collection, Iterable, Sequence
from typing import ClassVar

from agentsvc_drivers.errors import Refused, one_line
from agentsvc_drivers.linux.tools import MOST_TYPED_BYTES, Expectation, Tools
from agentsvc_drivers.shell import Coprocess
from agentsvc_drivers.threads import compute
from agentsvc_policies.linux.iptables import Iptables
from agentsvc_policies.linux.steps import Batch, Listing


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
        return batch.lines if batch.tool == "ipset" and size <= MOST_TYPED_BYTES else None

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
