"""The folders that jobs ship, as archives. The controller never looks inside them."""

import asyncio
import hashlib
import os
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path

from shoal.errors import InvalidArgument, NotFound, Unavailable
from shoal.protocol.home import Home
from shoal.records.jobs import MAX_SHIPPED_BYTES, MAX_SHIPPED_FILES
from shoal.util.durability import sync
from shoal.util.units import format_size

_MAX_ARCHIVE_BYTES = MAX_SHIPPED_BYTES + 4096 * MAX_SHIPPED_FILES  # with its headers
_UPLOAD_LIFETIME = 3600.0


class BundleStore:
    """A job's is a link beside its saves, so a sweep that ships one folder often stores it once."""

    def __init__(self, home: Home) -> None:
        self._uploads, self._checkpoints = home.uploads, home.checkpoints
        self.sweep()

    def of(self, job: str) -> Path:
        return self._checkpoints / job / "bundle.tar"

    def sweep(self) -> None:
        for upload in self._uploads.glob("*"):
            if upload.stat().st_mtime < time.time() - _UPLOAD_LIFETIME:
                upload.unlink()

    async def receive(self, pieces: AsyncIterator[bytes]) -> str:
        digest = hashlib.sha256()
        with _explained():
            self._uploads.mkdir(exist_ok=True)
            self.sweep()
            with tempfile.NamedTemporaryFile(dir=self._uploads) as draft:
                async for piece in pieces:
                    digest.update(piece)
                    draft.write(piece)
                    if draft.tell() > _MAX_ARCHIVE_BYTES:
                        limit = format_size(MAX_SHIPPED_BYTES)
                        raise InvalidArgument(f"a shipped folder may have at most {limit}.")
                draft.flush()
                await asyncio.to_thread(sync, Path(draft.name))
                upload = self._uploads / digest.hexdigest()
                if not upload.exists():
                    os.link(draft.name, upload)
                upload.touch()
        return upload.name

    @contextmanager
    def attached(self, job: str, digest: str | None) -> Iterator[None]:
        """Give a job its bundle, and take it back if the job is refused."""
        if digest is None:
            yield
            return
        if not (self._uploads / digest).exists():
            raise NotFound("the job's bundle was not uploaded within the hour. Submit it again.")
        path = self.of(job)
        with _explained():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            os.link(self._uploads / digest, path)
            sync(path.parent)
        try:
            yield
        except BaseException:
            path.unlink()
            path.parent.rmdir()
            raise


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unavailable(f"the controller cannot store the shipped folder: {error}") from None
