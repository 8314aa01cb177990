"""The facts about a test bed that RFC 9411 asks a report to give."""

import os
import platform
import re
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path


def this_machine() -> dict[str, str]:
    processor = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", processor)
    name = model[1] if model else platform.machine()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return {
        "Date": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        "This machine": f"{name}, {os.cpu_count()} cores, {memory:.0f} GiB",
        "Virtualisation": "a virtual machine" if " hypervisor" in processor else "none that the CPU reports",
        "System": f"{platform.freedesktop_os_release()['PRETTY_NAME']}, Linux {platform.release()}",
        "agentsvc": f"{version('agentsvc')}, on Python {platform.python_version()}",
    }
