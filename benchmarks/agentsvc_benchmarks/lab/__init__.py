"""The lab: real Linux firewalls between two hosts, in network namespaces."""

from agentsvc_benchmarks.lab.lab import DEVICES, Lab

__all__ = ["DEVICES", "Lab"]
