"""The changes that one device has yet to take."""

import time

from agentsvc.deployments import SHORT, Job

RETRY_REFUSED_SECONDS = 30

Task = list[Job]  # jobs that ask for the same thing: a policy, and its renewals


class Backlog:
    """At most one task for each policy. A newer, different version supersedes the one that waits."""

    def __init__(self) -> None:
        self.waiting: dict[str, Task] = {}
        self.taken: dict[str, Task] = {}
        self.refused: dict[str, Task] = {}  # set aside, and offered again now and then
        self._retry_at = 0.0
        self._was_overtaken = False

    def __contains__(self, name: str) -> bool:
        return name in self.waiting or name in self.taken or name in self.refused

    def add(self, job: Job) -> None:
        self.refused.pop(job.name, None)
        self.waiting[job.name] = _merge(self.waiting.pop(job.name, []), [job])

    @property
    def has_ready(self) -> bool:
        return bool(self._ready())

    def has_urgent(self) -> bool:
        return any(task[-1].is_urgent for task in self._ready().values())

    def _ready(self) -> dict[str, Task]:
        """Only urgent blocks pass a change that is being prepared, so that no other arrives out of order."""
        passing, is_barred = {}, False
        for name, task in self.waiting.items():
            is_barred = is_barred or task[0].preparation == "due"
            may_pass = not is_barred or task[-1].is_urgent or task[0].preparation == "done"
            if task[-1].is_optimising:
                is_barred, may_pass = True, False
            if may_pass and not all(job.held_back for job in task):
                passing[name] = task
        return passing

    def take(self) -> list[Task]:
        """All that is ready, except that urgent blocks and long work take turns.

        Each task must then be marked `done`, or `put_back`.
        """
        self.taken = ready = self._ready()
        others = {name: task for name, task in ready.items() if not task[-1].is_urgent}
        if len(others) < len(ready) and sum(task[-1].weight for task in others.values()) > SHORT:
            self.taken = (
                others if self._was_overtaken else {n: t for n, t in ready.items() if n not in others}
            )
        self._was_overtaken = bool(others) and others.keys().isdisjoint(self.taken)
        for name in self.taken:
            del self.waiting[name]
        return list(self.taken.values())

    def done(self, task: Task, refused: bool = False) -> None:
        name = task[0].name
        del self.taken[name]
        if refused and name not in self.waiting:
            self.refused[name] = task
            self._retry_at = time.monotonic() + RETRY_REFUSED_SECONDS

    def put_back(self) -> None:
        for name, task in self.taken.items():
            self.waiting[name] = _merge(task, self.waiting[name]) if name in self.waiting else task
        self.taken = {}

    def everything(self) -> dict[str, Task]:
        return {
            name: [job for tasks in (self.refused, self.taken, self.waiting) for job in tasks.get(name, ())]
            for name in self.refused | self.taken | self.waiting
        }

    def retry_refused(self) -> None:
        if self.refused and time.monotonic() > self._retry_at:
            self.waiting, self.refused = self.refused | self.waiting, {}


def _merge(older: Task, newer: Task) -> Task:
    if older and older[0].content == newer[0].content:
        return older + newer
    for job in older:
        if job.result.status == "pending":
            job.end("superseded")
    return newer
