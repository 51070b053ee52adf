"""The layout of a node's directory: the agent's own files, and each worker's logs and reports."""

import os
import shutil
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, field

from shoal.protocol.codec import decode
from shoal.protocol.messages import WorkerReport
from shoal.records.arrays import JOB_ID, base_id
from shoal.records.jobs import WorkerId


# Field names are spelt out so that renaming an attribute cannot change the file's format.
class AgentSettings(Struct, frozen=True):
    """The contents of an agent's settings file: its node's name and the cluster's secret."""

    name: str = field(name="name")
    secret: str = field(name="secret")


class NodeFiles:
    """The paths inside one node's directory."""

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
        return max(self._job_numbers().values(), default=0)

    def delete_jobs(self, last: int, kept: Container[int]) -> None:
        for name, number in self._job_numbers().items():
            if number <= last and number not in kept:
                shutil.rmtree(self.job(name), ignore_errors=True)

    def shipped(self, job: str) -> Path:
        """Return the directory into which a job's shipped code is unpacked on this node."""
        return self.job(job) / "shipped"

    def log(self, worker: WorkerId) -> Path:
        """Return the path of a worker's raw output. If the file exists, a start was attempted."""
        return self._of(worker, "log")

    def switches(self, worker: WorkerId) -> Path:
        """Return the path of the offsets at which a log changes between stdout and stderr."""
        return self._of(worker, "switches")

    def gaps(self, worker: WorkerId) -> Path:
        """Return the path of an empty file whose presence says that a log lacks some output."""
        return self._of(worker, "gaps")

    def report(self, worker: WorkerId) -> Path:
        """Return the path of the report on how a worker exited."""
        return self._of(worker, "exit")

    def read_report(self, worker: WorkerId) -> WorkerReport | None:
        with suppress(OSError, ValueError):
            return decode(self.report(worker).read_bytes(), WorkerReport)
        return None

    def scratch(self, worker: WorkerId) -> Path:
        """Return a temporary directory that the worker may create, removed when it ends."""
        return self._of(worker, "scratch")

    def all_scratch(self) -> list[Path]:
        return list(self._jobs.glob("*/*.scratch"))

    def error_file(self, worker: WorkerId) -> Path:
        return self._of(worker, "error.json")

    def _job_numbers(self) -> dict[str, int]:
        """Return the number of the job, or of the array, that each folder belongs to."""
        names = os.listdir(self._jobs) if self._jobs.exists() else []
        return {name: int(base_id(name)) for name in names if JOB_ID.fullmatch(name)}

    def _of(self, worker: WorkerId, suffix: str) -> Path:
        return self._jobs / f"{worker.job}/{worker.slot}-{worker.attempt}.{suffix}"
