"""An emulated Cisco IOS router. It is a second opinion, so it shares no code with the drivers or policies."""

from agentsvc_benchmarks.router.settings import Settings, StartError

__all__ = ["Settings", "StartError"]
