"""Exact analysis in a process of its own, which can be slow or be killed without delaying other changes."""

import asyncio
import json
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from agentsvc.worker import Worker
from agentsvc_policies.composition import LOOPBACK
from agentsvc_policies.errors import TooComplex
from agentsvc_policies.model import Policy

SECONDS, START_UP_SECONDS = 10.0, 30.0
MAX_WEIGHT = 300_000

T = TypeVar("T")


class Comparison(NamedTuple):
    """What a device holds, and the policy that would replace the one of that name."""

    held: list[Policy]
    name: str
    policy: Policy | None
    document: bytes | None


class Analyst:
    def __init__(self) -> None:
        self._optimising, self._comparing = asyncio.Lock(), asyncio.Lock()  # one process at a time for each
        self._comparer = Worker()

    def close(self) -> None:
        self._comparer.close()

    async def optimised(self, policy: Policy) -> Policy:
        if not policy.optimize or policy.optimized:
            return policy
        try:
            return await _in_turn(self._optimising, partial(optimised, policy))
        except TimeoutError:
            return _as_written(policy, "other policies kept the optimiser busy")

    async def verdicts(self, comparisons: Callable[[], list[Comparison]]) -> list[dict[str, Any] | str] | str:
        """What changes in each case, or why that is not known. `comparisons` is called in a thread."""

        def work(seconds: float) -> list[dict[str, Any] | str]:
            cases = comparisons()
            lists = {id(case.held): case.held for case in cases}.values()
            largest = max(sum(policy.weight for policy in held) for held in lists)
            if largest + max(case.policy.weight if case.policy else 0 for case in cases) > MAX_WEIGHT:
                raise TooComplex(f"they have more than {MAX_WEIGHT:,} entries")
            return self._comparer.run(partial(_compare, cases), seconds)

        try:
            return await _in_turn(self._comparing, work)
        except TooComplex as error:
            return str(error)
        except TimeoutError:
            return "other dry runs kept the analysis busy"


def optimised(policy: Policy, seconds: float) -> Policy:
    """Blocks its thread. If the optimiser cannot finish, the written rules do the same job."""
    try:
        with closing(Worker()) as worker:
            return (
                worker.run(partial(_optimise, policy), seconds)
                if policy.optimize and policy.rules
                else policy
            )
    except TooComplex as error:
        return _as_written(policy, str(error))


def _as_written(policy: Policy, reason: str) -> Policy:
    return replace(policy, optimize=False, notes=(*policy.notes, f"not optimised: {reason}"))


async def _in_turn(lock: asyncio.Lock, work: Callable[[float], T]) -> T:
    async with asyncio.timeout(SECONDS):
        await lock.acquire()
    try:
        return await asyncio.to_thread(work, SECONDS)
    finally:
        lock.release()


def _optimise(policy: Policy, seconds: float) -> Policy:
    from agentsvc_policies.analysis.optimiser import optimise

    return optimise(policy, seconds)


def _compare(cases: Sequence[Comparison], seconds: float) -> list[dict[str, Any] | str]:
    from agentsvc_policies.analysis.reports import changes

    deadline, found = time.monotonic() + seconds, list[dict[str, Any] | str]()
    for stored, name, policy, body in cases:
        held = [LOOPBACK, *stored]
        try:
            if (left := round(deadline - time.monotonic(), 1)) <= 0:
                raise TooComplex(f"it takes more than {seconds:g} s")
            wanted = [each for each in held if each.name != name] + ([policy] if policy else [])
            found.append(changes(held, wanted, ({}, {name: json.loads(body)} if body else {}), left))
        except TooComplex as error:
            found.append(str(error))
    return found
