"""Copying a file or a folder from a shipped job's node, in parts, so that any size fits in memory.

A name that the node lists is checked like any other input: nothing is written outside the target.
"""

import logging
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from shoal.client.connection import ApiConnection
from shoal.client.remote import api_path
from shoal.errors import InvalidArgument, NotFound, Unavailable
from shoal.protocol.file_part import FilePart
from shoal.records.job_files import FileRequest, parts_of

logger = logging.getLogger(__name__)

MAX_DEPTH = 100
_TRIES = 3


def fetch(
    connection: ApiConnection,
    job: str,
    path: str,
    destination: str | os.PathLike[str] | None,
    node: str | None,
) -> Path:
    """Copy `path` from a job's folder to `destination`, as `cp -r` would, and return the copy."""
    parts = parts_of(path)
    copier = _Copier(connection, job, node)
    first = copier.read(parts)
    if first.info.kind == "missing":
        nodes = ", ".join([first.node, *first.other_nodes])
        raise NotFound(
            f"job {job} has no {path!r} in its folder on node {nodes}. Give a path that is "
            "relative to the shipped directory."
        )
    if first.info.kind == "refused":
        raise InvalidArgument(f"cannot fetch {path!r}: {first.info.reason}.")
    if first.other_nodes:
        logger.warning(
            "this is the copy on node %s. Job %s also ran on %s: to fetch from there, give --node.",
            first.node,
            job,
            ", ".join(first.other_nodes),
        )
    copier.node = first.node
    try:
        target = _target(job, parts, destination)
        target.parent.mkdir(parents=True, exist_ok=True)
        if first.info.kind == "file":
            copier.copy_file(parts, first, target)
        else:
            copier.copy_folder(parts, first, target, 0)
    except OSError as error:
        raise InvalidArgument(
            f"cannot write the copy of {path!r}: {error}. Give another destination."
        ) from None
    return target


def _target(job: str, parts: tuple[str, ...], destination: str | os.PathLike[str] | None) -> Path:
    if destination is None:
        # The whole folder has the shipped code too, which must not replace the user's newer files.
        return Path(parts[-1] if parts else f"job-{job}")
    given = Path(destination)
    is_folder = given.is_dir() or os.fspath(destination).endswith("/")
    return given.joinpath(*parts[-1:]) if is_folder else given


class _Copier:
    """Reads paths in a job's folder on `node`, and writes their copies."""

    def __init__(self, connection: ApiConnection, job: str, node: str | None) -> None:
        self.node = node
        self._call, self._route = connection.call, f"{api_path(job)}/fetch"
        self._has_begun = False

    def read(self, parts: tuple[str, ...], offset: int = 0, after: str = "") -> FilePart:
        asked = FileRequest(path="/".join(parts) or ".", offset=offset, after=after, node=self.node)
        part: FilePart = self._call(
            "POST", self._route, FilePart, body=asked, retry=self._has_begun
        )
        self._has_begun = True
        return part

    def copy_folder(
        self, parts: tuple[str, ...], first: FilePart, target: Path, depth: int
    ) -> None:
        if depth > MAX_DEPTH:
            raise InvalidArgument(f"fetch takes folders up to {MAX_DEPTH} deep. Name a deeper one.")
        if depth and target.is_symlink():
            raise InvalidArgument(f"{target} is a link. Remove it, or give another destination.")
        target.mkdir(exist_ok=True)
        for name in self._names(parts, first):
            inner = (*parts, name)
            part = self.read(inner)
            if part.info.kind == "file":
                self.copy_file(inner, part, target / name)
            elif part.info.kind == "folder" and not part.info.is_link:
                self.copy_folder(inner, part, target / name, depth + 1)
            else:
                reasons = {"folder": "it is a link to a folder", "missing": "nothing is there"}
                reason = reasons.get(part.info.kind, part.info.reason)
                logger.warning("left out %r: %s.", "/".join(inner), reason)

    def copy_file(self, parts: tuple[str, ...], first: FilePart, target: Path) -> None:
        """Write a file's copy under another name, and give it its own only once it is whole."""
        if target.exists() and not (target.is_file() or target.is_symlink()):
            raise InvalidArgument(f"{target} exists, and is no file. Give another destination.")
        draft = target.with_name(f".shoal-{secrets.token_hex(8)}.draft")
        mode = first.info.mode & 0o777 | 0o600
        try:
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                for _ in range(_TRIES):
                    if self._download(parts, first, file):
                        break
                    first = self.read(parts)
                else:
                    raise Unavailable(
                        f"the job replaced or deleted {'/'.join(parts)!r} during each of {_TRIES} "
                        "tries to copy it. Fetch it once it is at rest."
                    )
            os.utime(draft, ns=(first.info.modified_ns,) * 2)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    def _download(self, parts: tuple[str, ...], first: FilePart, file: BinaryIO) -> bool:
        """Write a file up to the size that it had at `first`. False if it is replaced meanwhile."""
        file.seek(0)
        file.truncate()
        part, size = first, first.info.size
        while part.info.kind == "file" and part.info.inode == first.info.inode:
            if part.info.size < size or (size and not part.data):
                break
            file.write(part.data[: size - file.tell()])
            if file.tell() == size:
                if part.info.modified_ns == first.info.modified_ns:
                    return True
                if part.info.size == size:  # written anew, where a log would have grown
                    break
                logger.warning("the job wrote to %r while it was copied.", "/".join(parts))
                return True
            part = self.read(parts, file.tell())
        return False

    def _names(self, parts: tuple[str, ...], page: FilePart) -> Iterator[str]:
        while True:
            for name in page.info.names:
                if name in ("", ".", "..") or "/" in name or "\0" in name:
                    raise Unavailable(f"node {page.node} listed {name!r}, which is no file's name.")
                yield name
            if not (page.info.has_more_names and page.info.names):
                return
            page = self.read(parts, after=page.info.names[-1])
