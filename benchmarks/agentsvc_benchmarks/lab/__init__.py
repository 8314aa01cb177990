"""The lab: real Linux firewalls and emulated routers between two hosts, in network namespaces."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from agentsvc_benchmarks.lab.lab import Lab
from agentsvc_benchmarks.lab.lone_router import LoneRouter
from agentsvc_benchmarks.lab.sandbox import LabError
from agentsvc_benchmarks.lab.topology import DEVICES, LabDevice

__all__ = ["DEVICES", "Lab", "LoneRouter", "open_lab"]


@contextmanager
def open_lab(
    devices: Sequence[LabDevice] = DEVICES, link_bits: int | None = None, label: str = ""
) -> Iterator[Lab | LoneRouter]:
    """The lab; or where that cannot be built, and no shaped link is asked for, its last router alone."""
    with ExitStack() as stack:
        lab: Lab | LoneRouter
        try:
            lab = stack.enter_context(Lab(devices, link_bits, label))
        except LabError as error:
            if link_bits or not devices[-1].profile:
                raise
            lab = stack.enter_context(LoneRouter(devices[-1], str(error)))
        yield lab
