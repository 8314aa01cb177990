"""A PostgreSQL server for tests and benchmarks. It listens on a socket file, which every node can reach."""

import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any, Self

import psycopg

from agentsvc_benchmarks.lab.sandbox import LabError


class Postgres:
    """With the default settings, so every commit is synced."""

    def __init__(self) -> None:
        if not (found := list(Path("/usr/lib/postgresql").glob("*/bin/initdb"))):
            raise LabError("this needs Debian's package postgresql")
        self._programs = max(found, key=lambda path: float(path.parts[-3])).parent
        self._numbers = itertools.count()

    def __enter__(self) -> Self:
        self._folder = Path(tempfile.mkdtemp(prefix="postgres-", dir="/var/tmp"))  # /tmp may be memory
        self._user: dict[str, Any] = {} if os.geteuid() else {"user": "nobody"}
        if self._user:
            shutil.chown(self._folder, "nobody")
        self._run("initdb", "--username=agentsvc", "--auth=trust", "--no-sync", "--locale=C.UTF-8")
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.crash()
        shutil.rmtree(self._folder)

    def start(self) -> None:
        self._run("pg_ctl", "start", "--wait", "--log=log", "-o", f"-c listen_addresses= -k {self._folder}")

    def crash(self) -> None:
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def new_database(self) -> str:
        """Its URL."""
        name = f"store{next(self._numbers)}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"create database {name}")
        return self._url(name)

    def _url(self, name: str) -> str:
        return f"postgresql://agentsvc@/{name}?host={self._folder}"

    def _run(self, program: str, *arguments: str) -> None:
        command = [str(self._programs / program), f"--pgdata={self._folder}/data", *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=self._folder, **self._user)
