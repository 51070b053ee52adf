"""The layout of a node's directory: the agent's own files, and each worker's logs and reports."""

import copy
import os
import shutil
import threading
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import Self

from msgspec import Struct, field

from shoal.node.accounts import lookup, privileges, workspaces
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
        self.spare_home = root / "home"
        self._jobs = root / "jobs"
        self._workspaces_link = root / "workspaces"
        self._workspace: Path | None = None

    def job(self, job: str) -> Path:
        return self._jobs / job

    def workspace(self, job: str) -> Path:
        """Return the folder of the files that a job's own processes use.

        Unless the job runs under its owner's account, that is the folder of its logs.
        """
        if self._workspace is not None:
            return self._workspace
        folder = workspaces.find(self._workspaces_link)
        return folder / job if folder and (folder / job).exists() else self.job(job)

    def make_workspace(self, job: str) -> None:
        """Give a job a workspace that its owner can reach. Raises ShoalError unless run as root."""
        lookup.require_root()
        folder = workspaces.find(self._workspaces_link) or workspaces.create(self._workspaces_link)
        (folder / job).mkdir(mode=0o700, exist_ok=True)
        if not (folder / self.contact.name).exists():
            self.share_contact()

    def share_contact(self) -> None:
        """Copy the controller's address to where jobs with a workspace of their own read it."""
        if folder := workspaces.find(self._workspaces_link):
            draft = folder / "controller.draft"
            draft.write_bytes(self.contact.read_bytes())
            draft.chmod(0o644)
            draft.replace(folder / self.contact.name)

    def for_job(self, job: str) -> Self:
        """Return the paths as a job's processes must use them, who may not enter this directory."""
        if (workspace := self.workspace(job)) == self.job(job):
            return self
        own = copy.copy(self)
        own._workspace, own.spare_home = workspace, workspace / "home"
        own.contact = workspace.parent / self.contact.name
        return own

    def last_job(self) -> int:
        return max(self._job_numbers().values(), default=0)

    def delete_jobs(self, last: int, kept: Container[int]) -> None:
        for name, number in self._job_numbers().items():
            if number <= last and number not in kept:
                if (workspace := self.workspace(name)) != self.job(name):
                    workspaces.remove(workspace, workspace)
                    with suppress(OSError):
                        workspace.rmdir()  # its owner may not
                shutil.rmtree(self.job(name), ignore_errors=True)

    def shipped(self, job: str) -> Path:
        """Return the directory into which a job's shipped code is unpacked on this node."""
        return self.workspace(job) / "shipped"

    def log(self, worker: WorkerId) -> Path:
        """Return the path of a worker's raw output. If the file exists, a start was attempted."""
        return self._of(worker, "log")

    def switches(self, worker: WorkerId) -> Path:
        """Return the path of the offsets at which a log changes between stdout and stderr."""
        return self._of(worker, "switches")

    def gaps(self, worker: WorkerId) -> Path:
        """Return the path of a file that says, if it is there and empty, that a log has gaps."""
        return self._of(worker, "gaps")

    def report(self, worker: WorkerId) -> Path:
        """Return the path of the report on how a worker exited."""
        return self._of(worker, "exit")

    def has_report(self, worker: WorkerId) -> bool:
        """Return whether a report is stored. Its file may be made early, and is empty till then."""
        with suppress(OSError):
            return self.report(worker).stat().st_size > 0
        return False

    def read_report(self, worker: WorkerId) -> WorkerReport | None:
        with suppress(OSError, ValueError):
            return decode(self.report(worker).read_bytes(), WorkerReport)
        return None

    def scratch(self, worker: WorkerId) -> Path:
        """Return a temporary directory that the worker may create, removed when it ends."""
        return self.workspace(worker.job) / self._of(worker, "scratch").name

    def all_scratch(self) -> list[Path]:
        """Return the scratch directories that exist, or that may exist in a user's workspace."""
        found = list(self._jobs.glob("*/*.scratch"))
        if folder := workspaces.find(self._workspaces_link):
            found += [
                folder / report.parent.name / report.with_suffix(".scratch").name
                for report in self._jobs.glob("*/*.exit")
                if not report.stat().st_size  # its supervisor did not live to remove it
            ]
        return found

    @staticmethod
    def remove_scratch(scratch: Path) -> None:
        """Remove a scratch directory. For a user's, root does not wait: they could hold it up."""
        paths = (scratch.parent, scratch)
        if privileges.is_anothers(scratch.parent):
            threading.Thread(target=workspaces.remove, args=paths, daemon=True).start()
        else:
            workspaces.remove(*paths)

    def error_file(self, worker: WorkerId) -> Path:
        return self.workspace(worker.job) / self._of(worker, "error.json").name

    def _job_numbers(self) -> dict[str, int]:
        """Return the number of the job, or of the array, that each folder belongs to."""
        names = os.listdir(self._jobs) if self._jobs.exists() else []
        return {name: int(base_id(name)) for name in names if JOB_ID.fullmatch(name)}

    def _of(self, worker: WorkerId, suffix: str) -> Path:
        return self._jobs / f"{worker.job}/{worker.slot}-{worker.attempt}.{suffix}"
