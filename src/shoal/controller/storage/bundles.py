"""Storage for bundles: tar archives of the directories that users ship with their jobs.

The controller never looks inside them.
"""

import asyncio
import hashlib
import os
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path

from shoal.errors import InvalidArgument, NotFound, Unavailable
from shoal.protocol.home import Home
from shoal.records.arrays import base_id
from shoal.records.jobs import MAX_SHIPPED_BYTES, MAX_SHIPPED_FILES
from shoal.util import clock
from shoal.util.durability import sync
from shoal.util.units import format_size

_MAX_ARCHIVE_BYTES = MAX_SHIPPED_BYTES + 4096 * MAX_SHIPPED_FILES  # with its headers
_UPLOAD_LIFETIME = 3600.0
_PARTIAL = "tmp"  # begins the name of an upload that is under way


class BundleStore:
    """The uploaded archives of shipped directories, named by their SHA-256.

    A job's bundle is a hard link to the upload, beside the job's checkpoints. So many jobs that
    ship the same directory store it once. An array's elements have its bundle.
    """

    def __init__(self, home: Home) -> None:
        self._uploads, self._checkpoints = home.uploads, home.checkpoints
        for leftover in self._uploads.glob(f"{_PARTIAL}*"):
            leftover.unlink()
        self.delete_stale_uploads()

    def path_of(self, job: str) -> Path:
        return self._checkpoints / base_id(job) / "bundle.tar"

    def delete_stale_uploads(self) -> None:
        oldest = clock.now() - _UPLOAD_LIFETIME
        for upload in self._uploads.glob("*"):
            if not upload.name.startswith(_PARTIAL) and upload.stat().st_mtime < oldest:
                upload.unlink()

    async def receive(self, chunks: AsyncIterator[bytes]) -> str:
        """Store an uploaded archive, and return its SHA-256 digest."""
        digest = hashlib.sha256()
        with _translate_errors():
            self._uploads.mkdir(exist_ok=True)
            self.delete_stale_uploads()
            with tempfile.NamedTemporaryFile(prefix=_PARTIAL, dir=self._uploads) as temporary:
                async for chunk in chunks:
                    digest.update(chunk)
                    temporary.write(chunk)
                    if temporary.tell() > _MAX_ARCHIVE_BYTES:
                        limit = format_size(MAX_SHIPPED_BYTES)
                        raise InvalidArgument(f"a shipped directory may have at most {limit}.")
                temporary.flush()
                await asyncio.to_thread(sync, Path(temporary.name))
                upload = self._uploads / digest.hexdigest()
                if not upload.exists():
                    os.link(temporary.name, upload)
                os.utime(upload, (clock.now(),) * 2)  # its age counts by the controller's clock
        return upload.name

    def renew(self, job: str, digest: str) -> bool:
        """Make a job's bundle an upload again, and return False if it is no longer stored."""
        upload = self._uploads / digest
        with _translate_errors():
            if not upload.exists():
                if not self.path_of(job).exists():
                    return False
                os.link(self.path_of(job), upload)
            os.utime(upload, (clock.now(),) * 2)
        return True

    @contextmanager
    def attached(self, job: str, digest: str | None) -> Iterator[None]:
        """Link the upload `digest` to a job, and remove the link if the block raises."""
        if digest is None:
            yield
            return
        if not (self._uploads / digest).exists():
            raise NotFound("the job's bundle was not uploaded within the hour. Submit it again.")
        path = self.path_of(job)
        with _translate_errors():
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
def _translate_errors() -> Iterator[None]:
    """Turn an OSError into an Unavailable error that a user can read."""
    try:
        yield
    except OSError as error:
        raise Unavailable(f"the controller cannot store the shipped directory: {error}") from None
