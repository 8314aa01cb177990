"""`agentsvc serve` as a process of its own, with a state folder that ends with it."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agentsvc_benchmarks.lab.sandbox import LabError


@contextmanager
def serving(inventory: Path) -> Iterator[tuple[str, str]]:
    """Its URL and admin token. It runs in this thread's network namespace."""
    token = secrets.token_urlsafe()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AGENTSVC_")}
    command = [sys.executable, "-m", "agentsvc", "serve", "--json", "--port=0", f"--inventory={inventory}"]
    with (
        tempfile.TemporaryDirectory() as state,
        (log := Path(state, "log")).open("w") as errors,
        subprocess.Popen(
            [*command, f"--state={state}"],
            stdout=subprocess.PIPE,
            stderr=errors,
            env=environment | {"AGENTSVC_ADMIN_TOKEN": token},
        ) as process,
    ):
        try:
            if not (process.stdout and (started := process.stdout.readline())):
                raise LabError(f"the service did not start: {log.read_text()}")
            yield json.loads(started)["url"], token
        finally:
            process.terminate()
