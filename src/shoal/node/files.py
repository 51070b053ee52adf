"""Where a node keeps things."""

import os
import shutil
from collections.abc import Container
from pathlib import Path

from msgspec import Struct, field

from shoal.records.jobs import WorkerId


# Field names are spelt out so that renaming an attribute cannot change the file's format.
class AgentSettings(Struct, frozen=True):
    name: str = field(name="name")
    secret: str = field(name="secret")


class NodeFiles:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.settings = root / "agent.json"
        self.contact = root / "controller.json"
        self.lock = root / "agent.lock"
        self.agent_log = root / "agent.log"
        self._jobs = root / "jobs"

    def job(self, job: str) -> Path:
        return self._jobs / job

    def last_job(self) -> int:
        return max(self._job_numbers(), default=0)

    def delete_jobs(self, last: int, kept: Container[int]) -> None:
        for number in self._job_numbers():
            if number <= last and number not in kept:
                shutil.rmtree(self.job(str(number)), ignore_errors=True)

    def shipped(self, job: str) -> Path:
        """Where the job's bundle is unpacked, for all of its workers on this node."""
        return self.job(job) / "shipped"

    def log(self, worker: WorkerId) -> Path:
        """The worker's output, byte for byte. That it exists proves that a start was tried."""
        return self._of(worker, "log")

    def switches(self, worker: WorkerId) -> Path:
        return self._of(worker, "switches")

    def report(self, worker: WorkerId) -> Path:
        return self._of(worker, "exit")

    def scratch(self, worker: WorkerId) -> Path:
        """A folder that the worker may make, removed when it ends."""
        return self._of(worker, "scratch")

    def error_file(self, worker: WorkerId) -> Path:
        return self._of(worker, "error.json")

    def _job_numbers(self) -> list[int]:
        names = os.listdir(self._jobs) if self._jobs.exists() else []
        return [int(name) for name in names if name.isdecimal()]

    def _of(self, worker: WorkerId, suffix: str) -> Path:
        return self.job(worker.job) / f"{worker.slot}-{worker.attempt}.{suffix}"
