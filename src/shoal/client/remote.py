"""The `Jobs` of a controller in another process."""

from typing import IO
from urllib.parse import quote

from shoal.client.connection import ApiConnection
from shoal.errors import NotFound
from shoal.protocol.api import JobStatus, News, Watch
from shoal.protocol.messages import LogPosition
from shoal.records.jobs import JobSpec
from shoal.records.scheduling import Why


class RemoteJobs:
    def __init__(self, connection: ApiConnection) -> None:
        self._call = connection.call

    def upload(self, archive: IO[bytes]) -> str:
        digest: str = self._call("POST", "/bundles", str, body=archive)
        return digest

    def submit(self, spec: JobSpec) -> str:
        job: str = self._call("POST", "/jobs", str, body=spec)
        return job

    def status(self, job: str, wait: float = 0.0, *, patient: bool = True) -> JobStatus:
        query = {"wait": wait}
        status: JobStatus = self._call("GET", at(job), JobStatus, query=query, patient=patient)
        return status

    def why(self, job: str, *, patient: bool = True) -> Why:
        why: Why = self._call("GET", f"{at(job)}/why", Why, patient=patient)
        return why

    def cancel(self, job: str, grace: float | None = None) -> None:
        self._call("POST", f"{at(job)}/cancel", None, query={"grace": grace})

    def watch(self, job: str, after: int, logs: list[LogPosition], wait: float) -> News:
        asked = Watch(after, logs, wait)
        news: News = self._call("POST", f"{at(job)}/watch", News, body=asked, patient=True)
        return news


def at(name: str, kind: str = "job") -> str:
    """The path of a job or a node."""
    if not name.strip(".") or "/" in name or not name.isprintable():
        raise NotFound(f"there is no {kind} {name!r}. `shoal {kind}s` lists those that exist.")
    return f"/{kind}s/{quote(name, safe='')}"
