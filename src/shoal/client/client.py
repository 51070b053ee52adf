"""`shoal.Client`: what the commands do, as methods."""

import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

from shoal.client.connection import ApiConnection
from shoal.client.logs import read_logs
from shoal.client.remote import RemoteJobs, at
from shoal.errors import InvalidArgument, StillRunning
from shoal.protocol.api import (
    LONGEST_WAIT,
    PAGE_SIZE,
    JobStatus,
    NodeStatus,
    QueueShare,
    Usage,
    UserStatus,
)
from shoal.records.jobs import Event
from shoal.records.scheduling import Why
from shoal.submit.options import JOB_OPTIONS
from shoal.submit.submission import describe_job, submit_job


class Client:
    """A controller: by default that at SHOAL_ADDRESS, or else the one running in SHOAL_HOME.

    Threads may share a client. Whatever is refused raises a `ShoalError` that says why.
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
        env: Mapping[str, str] | None = None,
        max_restarts: int | None = None,
        ship: str | os.PathLike[str] | None = None,
    ) -> str:
        """Queue a job and return its id. The arguments are the flags of `shoal submit`."""
        arguments = locals()
        options = {option.name: arguments[option.name] for option in JOB_OPTIONS}
        return submit_job(self._jobs, describe_job(command, **options), ship)

    def status(self, job: str | int) -> JobStatus:
        return self._jobs.status(str(job), patient=False)

    def wait(self, job: str | int, timeout: float | None = None) -> JobStatus:
        """Return once the job has ended, however it did. Raises TimeoutError after `timeout`."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        status = self.status(job)
        while not status.state.is_final:
            if not (left := deadline - time.monotonic()) > 0:
                raise StillRunning(f"job {job} is still {status.state} after {timeout:g}s.")
            status = self._jobs.status(str(job), min(left, LONGEST_WAIT))
        return status

    def cancel(self, job: str | int) -> None:
        """Tell the job's workers to stop. `wait` returns when they have."""
        self._jobs.cancel(str(job))

    def why(self, job: str | int) -> Why:
        return self._jobs.why(str(job), patient=False)

    def events(self, job: str | int) -> list[Event]:
        events: list[Event] = []
        path = f"{at(str(job))}/events"
        while len(page := self._call("GET", path, list[Event], query={"after": len(events)})):
            events += page
        return events

    def logs(self, job: str | int, worker: int | None = None, *, tail: int | None = None) -> str:
        """The output so far, as text. Lines are marked if they are from several workers."""
        return b"".join(self.stream_logs(job, worker, tail=tail)).decode(errors="replace")

    def stream_logs(
        self,
        job: str | int,
        worker: int | None = None,
        *,
        tail: int | None = None,
        follow: bool = False,
    ) -> Iterator[bytes]:
        """The output's exact bytes, in pieces; with `follow`, until the job has ended."""
        if tail is not None and tail < 0:
            raise InvalidArgument(f"--tail must be 0 lines or more, not {tail}.")
        return read_logs(self._jobs, str(job), worker, tail, follow)

    def jobs(
        self,
        *,
        user: str | None = None,
        queue: str | None = None,
        state: str | None = None,
        history: int | None = PAGE_SIZE,
    ) -> list[JobStatus]:
        """The unfinished jobs and the newest `history` finished ones (None: all), oldest first."""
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
        """Each queue's share of the nodes with this label, parents first."""
        return list(self._call("GET", "/queues", list[QueueShare], query={"label": label}))

    def nodes(self) -> list[NodeStatus]:
        return list(self._call("GET", "/nodes", list[NodeStatus]))

    def usage(self, since: float | None = None, until: float | None = None) -> list[Usage]:
        """CPU and GPU hours by user and queue, in the clock hours that overlap these Unix times."""
        return list(
            self._call("GET", "/usage", list[Usage], query={"since": since, "until": until})
        )

    # For admins

    def label(self, node: str, label: str) -> None:
        """Give a node a label, or take it away with ""."""
        self._call("POST", f"{at(node, 'node')}/label", None, query={"label": label})

    def drain(self, node: str, *, force: bool = False) -> None:
        """Place nothing more on a node. Elastic jobs leave it, and with `force` so do all."""
        self._call("POST", f"{at(node, 'node')}/drain", None, query={"force": force})

    def resume(self, node: str) -> None:
        self._call("POST", f"{at(node, 'node')}/resume", None)

    def reload(self) -> list[str]:
        """Apply the config file as it is now. Returns the keys in it that have no effect."""
        return list(self._call("POST", "/reload", list[str]))

    def add_token(self, user: str, *, admin: bool = False) -> str:
        return str(self._call("POST", "/tokens", str, query={"user": user, "admin": admin}))

    def revoke_tokens(self, user: str) -> None:
        self._call("DELETE", "/tokens", None, query={"user": user})

    def users(self) -> list[UserStatus]:
        """Those who have a token."""
        return list(self._call("GET", "/tokens", list[UserStatus]))
