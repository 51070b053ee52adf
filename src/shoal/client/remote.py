"""The job operations of a controller in another process, as calls to its HTTP API."""

from typing import IO
from urllib.parse import quote

from shoal.client.connection import ApiConnection
from shoal.errors import NotFound
from shoal.protocol.api import JobStatus, News, Watch
from shoal.protocol.execs import Link
from shoal.protocol.messages import LogPosition
from shoal.records.jobs import JobSpec
from shoal.records.scheduling import Why


class RemoteJobs:
    """The `Jobs` interface (submit, watch, cancel and so on), implemented over HTTP."""

    def __init__(self, connection: ApiConnection) -> None:
        self._call = connection.call
        self._websocket = connection.websocket

    def upload(self, archive: IO[bytes]) -> str:
        digest: str = self._call("POST", "/bundles", str, body=archive)
        return digest

    def submit(self, spec: JobSpec) -> str:
        job: str = self._call("POST", "/jobs", str, body=spec)
        return job

    def status(self, job: str, wait: float = 0.0, *, retry: bool = True) -> JobStatus:
        query = {"wait": wait}
        status: JobStatus = self._call("GET", api_path(job), JobStatus, query=query, retry=retry)
        return status

    def elements(self, job: str, skip: int) -> list[JobStatus]:
        path = f"{api_path(job)}/elements"
        return list(self._call("GET", path, list[JobStatus], query={"skip": skip}, retry=skip > 0))

    def why(self, job: str, *, retry: bool = True) -> Why:
        why: Why = self._call("GET", f"{api_path(job)}/why", Why, retry=retry)
        return why

    def cancel(self, job: str, grace: float | None = None) -> None:
        self._call("POST", f"{api_path(job)}/cancel", None, query={"grace": grace})

    def send_signal(self, job: str, number: int) -> None:
        self._call("POST", f"{api_path(job)}/signal", None, query={"number": number})

    def connect_exec(self, job: str) -> Link:
        self.status(job, retry=False)  # its errors name a wrong address, token or job
        return self._websocket(f"{api_path(job)}/exec")

    def watch(self, job: str, after: int, logs: list[LogPosition], wait: float) -> News:
        request = Watch(after, logs, wait)
        news: News = self._call("POST", f"{api_path(job)}/watch", News, body=request, retry=True)
        return news


def api_path(name: str, kind: str = "job") -> str:
    """Return the API's URL path for a job or a node. A name that none can have raises NotFound."""
    if not name.strip(".") or "/" in name or not name.isprintable():
        raise NotFound(f"there is no {kind} {name!r}. `shoal {kind}s` lists those that exist.")
    return f"/{kind}s/{quote(name, safe='')}"
