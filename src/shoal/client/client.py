"""`shoal.Client`: the operations of the `shoal` command, as Python methods."""

import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from shoal.client.connection import ApiConnection
from shoal.client.control import ControlMethods
from shoal.client.logs import read_logs
from shoal.client.remote import RemoteJobs, api_path
from shoal.errors import InvalidArgument, StillRunning
from shoal.protocol.api import (
    LONGEST_WAIT,
    PAGE_SIZE,
    JobStatus,
    NodeStatus,
    QueueShare,
    Rerun,
    Resubmitted,
    Usage,
    UserStatus,
    all_elements,
)
from shoal.records.jobs import Event
from shoal.records.metrics import Series
from shoal.records.nodes import check_drain_reason
from shoal.records.scheduling import Why
from shoal.submit.options import JOB_OPTIONS
from shoal.submit.submission import describe_job, submit_job, upload_directory
from shoal.util.notices import warn
from shoal.util.signals import parse_signal

if TYPE_CHECKING:
    from subprocess import CompletedProcess

    from shoal.protocol.joining import Invitation, NewInvitation


class Client(ControlMethods):
    """A client of a controller: by default the one at SHOAL_ADDRESS, or else that in SHOAL_HOME.

    Threads may share a client. A refused request raises a `ShoalError` that says why.
    """

    def __init__(
        self, address: str | None = None, token: str | None = None, *, ca_file: str | None = None
    ) -> None:
        self._connection = ApiConnection(address, token, ca_file)
        self._call = self._connection.call
        self._jobs = RemoteJobs(self._connection)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def submit(
        self,
        command: Sequence[str | os.PathLike[str]],
        *,
        workers: int | str | tuple[int, int] = 1,
        mode: str | None = None,
        cpus: float = 1,
        memory: int | str = 0,
        gpus: int = 0,
        queue: str | None = None,
        node_label: str | None = None,
        priority: int = 0,
        name: str = "",
        time_limit: float | str | None = None,
        on_time_limit: str = "fail",
        grace: float | str | None = None,
        notice_signal: int | str | None = None,
        resume: str | int | None = None,
        env: Mapping[str, str] | None = None,
        max_restarts: int | None = None,
        no_local_rank: bool = False,
        nodes: int | None = None,
        array: str | None = None,
        after: str | int | Sequence[str | int] | None = None,
        after_any: str | int | Sequence[str | int] | None = None,
        after_failure: str | int | Sequence[str | int] | None = None,
        hold: bool = False,
        output: str | os.PathLike[str] | None = None,
        ship: str | os.PathLike[str] | None = None,
    ) -> str:
        """Queue a job and return its id. The arguments are the flags of `shoal submit`."""
        arguments = locals()
        options = {option.name: arguments[option.name] for option in JOB_OPTIONS}
        return submit_job(self._jobs, describe_job(command, **options), ship)

    def status(self, job: str | int) -> JobStatus:
        return self._jobs.status(str(job), retry=False)

    def elements(self, job: str | int) -> list[JobStatus]:
        """Return the status of each of an array's elements, in the order of their indices."""
        return list(all_elements(self._jobs, str(job)))

    def rerun(
        self,
        job: str | int,
        *,
        failed: bool = False,
        env: Mapping[str, str] | None = None,
        ship: str | os.PathLike[str] | None = None,
    ) -> str:
        """Submit your job again, or an array's `failed` elements, and return the new id.

        It gets this process's environment. `env` and `ship` replace what an ended job has lost.
        """
        own = describe_job(["-"], env=env)
        asked = Rerun(
            failed=failed,
            environment=own.environment,
            explicit_variables=own.explicit_variables,
            bundle=None if ship is None else upload_directory(self._jobs, ship),
        )
        done: Resubmitted = self._call(
            "POST", f"{api_path(str(job))}/rerun", Resubmitted, body=asked
        )
        for line in done.warnings:
            warn(line)
        return done.job

    def wait(self, job: str | int, timeout: float | None = None) -> JobStatus:
        """Wait for a job to end, in any state, and return its status.

        Raises TimeoutError if the job has not ended after `timeout` seconds.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        status = self._jobs.status(str(job))
        while not status.state.is_final:
            if not (left := deadline - time.monotonic()) > 0:
                raise StillRunning(f"job {job} is still {status.state} after {timeout:g}s.")
            status = self._jobs.status(str(job), min(left, LONGEST_WAIT))
        return status

    def signal(self, job: str | int, signal: int | str) -> None:
        """Send a signal, such as "USR1", to the main process of each of a job's running workers."""
        self._jobs.send_signal(str(job), parse_signal(signal))

    def exec(
        self,
        job: str | int,
        command: Sequence[str | os.PathLike[str]],
        *,
        worker: int | None = None,
        input: bytes = b"",
        env: Mapping[str, str] | None = None,
        directory: str | os.PathLike[str] | None = None,
    ) -> "CompletedProcess[bytes]":
        """Run a command inside a running job, and return its exit code and its output."""
        from shoal.client.execs import describe_exec, run_captured

        request = describe_exec(command, worker, env, directory)
        return run_captured(self._jobs.connect_exec(str(job)), request, input)

    def shell(
        self,
        command: Sequence[str] = (),
        *,
        ship: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> int:
        """Do as `shoal shell` on this process's terminal, with the keywords of `submit`."""
        from shoal.client.terminal import PLACEHOLDER, run_shell

        return run_shell(self._jobs, describe_job(command or PLACEHOLDER, **options), ship)

    def why(self, job: str | int) -> Why:
        """Return the reason that a job is waiting, with the jobs ahead of it."""
        return self._jobs.why(str(job), retry=False)

    def events(self, job: str | int) -> list[Event]:
        """Return all of a job's events so far, oldest first."""
        events: list[Event] = []
        path = f"{api_path(str(job))}/events"
        while len(page := self._call("GET", path, list[Event], query={"after": len(events)})):
            events += page
        return events

    def metrics(self, job: str | int, *names: str) -> dict[str, Series]:
        """Return what a job has logged under these names, or under all, by name."""
        path = f"{api_path(str(job))}/metrics"
        found = self._call("GET", path, list[Series], query={"name": list(names)})
        return {series.name: series for series in found}

    def logs(self, job: str | int, worker: int | None = None, *, tail: int | None = None) -> str:
        """Return a job's output so far, as text.

        If it is from several workers, each line starts with its worker's number.
        """
        return b"".join(self.stream_logs(job, worker, tail=tail)).decode(errors="replace")

    def stream_logs(
        self,
        job: str | int,
        worker: int | None = None,
        *,
        tail: int | None = None,
        follow: bool = False,
        on_attempt: Callable[[Event], None] | None = None,
    ) -> Iterator[bytes]:
        """Yield a job's output as exact bytes, in chunks; with `follow`, until the job ends.

        For a worker that has started more than once, `on_attempt` is called with each attempt's
        `worker_started` event, ahead of that attempt's output.
        """
        if tail is not None and tail < 0:
            raise InvalidArgument(f"--tail must be 0 lines or more, not {tail}.")
        return read_logs(self._jobs, str(job), worker, tail, follow, on_attempt)

    def fetch(
        self,
        job: str | int,
        path: str | os.PathLike[str],
        destination: str | os.PathLike[str] | None = None,
        *,
        node: str | None = None,
    ) -> Path:
        """Copy a file or folder from a shipped job's folder, and return the copy's path."""
        from shoal.client.fetch import fetch  # most commands have no use for it

        return fetch(self._connection, str(job), os.fspath(path), destination, node)

    def jobs(
        self,
        *,
        user: str | None = None,
        queue: str | None = None,
        state: str | None = None,
        history: int | None = PAGE_SIZE,
    ) -> list[JobStatus]:
        """Return the unfinished jobs and the latest `history` finished ones, oldest first.

        With `history=None`, every finished job is included. An array is one entry.
        """
        found: dict[int, JobStatus] = {}
        query: dict[str, object] = {"user": user, "queue": queue, "state": state and state.lower()}
        left = math.inf if history is None else history
        while True:
            query["history"] = asked = min(left, PAGE_SIZE)
            page: list[JobStatus] = self._call("GET", "/jobs", list[JobStatus], query=query)
            found |= {int(job.id): job for job in page}
            finished = [job.id for job in page if job.state.is_final]
            left -= len(finished)
            if not left or len(finished) < asked:
                return [job for _, job in sorted(found.items())]
            query["before"] = finished[0]

    def queues(self, label: str = "") -> list[QueueShare]:
        """Return each queue's share of the nodes with this label, parent queues first."""
        return list(self._call("GET", "/queues", list[QueueShare], query={"label": label}))

    def nodes(self) -> list[NodeStatus]:
        return list(self._call("GET", "/nodes", list[NodeStatus]))

    def usage(self, since: float | None = None, until: float | None = None) -> list[Usage]:
        """Return CPU and GPU hours by user and queue, between two Unix times.

        Usage is recorded by clock hour, and every hour that overlaps the period counts in full.
        """
        return list(
            self._call("GET", "/usage", list[Usage], query={"since": since, "until": until})
        )

    # For admins

    def label(self, node: str, label: str) -> None:
        """Set a node's label, or remove it with ""."""
        self._call("POST", f"{api_path(node, 'node')}/label", None, query={"label": label})

    def drain(self, node: str, *, force: bool = False, reason: str = "") -> None:
        """Start no more workers on a node, and evict its elastic jobs, or with `force` all jobs.

        All users see the `reason` until the node is resumed.
        """
        query = {"force": force, "reason": check_drain_reason(reason)}
        self._call("POST", f"{api_path(node, 'node')}/drain", None, query=query)

    def resume(self, node: str) -> None:
        """Let a drained node run workers again."""
        self._call("POST", f"{api_path(node, 'node')}/resume", None)

    def invite(self, seconds: float = 86400) -> "NewInvitation":
        """Create an invitation with which machines can `shoal join`, for this long."""
        from shoal.protocol.joining import NewInvitation

        made: NewInvitation = self._call(
            "POST", "/invitations", NewInvitation, query={"seconds": seconds}
        )
        return made

    def invitations(self) -> "list[Invitation]":
        from shoal.protocol.joining import Invitation

        return list(self._call("GET", "/invitations", list[Invitation]))

    def revoke_invitation(self, invitation: str) -> None:
        """Stop later joins with the invitation that has this id or token."""
        from shoal.protocol.joining import invitation_id

        self._call("DELETE", f"/invitations/{invitation_id(invitation)}", None)

    def reload(self) -> list[str]:
        """Make the controller reread its config file, and return the keys that have no effect."""
        return list(self._call("POST", "/reload", list[str]))

    def add_token(self, user: str, *, admin: bool = False) -> str:
        """Create and return a new token for a user. It cannot be retrieved again."""
        return str(self._call("POST", "/tokens", str, query={"user": user, "admin": admin}))

    def revoke_tokens(self, user: str) -> None:
        self._call("DELETE", "/tokens", None, query={"user": user})

    def users(self) -> list[UserStatus]:
        """Return the users who have a token."""
        return list(self._call("GET", "/tokens", list[UserStatus]))
