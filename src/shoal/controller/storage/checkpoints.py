"""Storage for the checkpoints and final results that training jobs upload to the controller.

The controller never looks inside them.
"""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from shoal.controller.storage.committer import Committer
from shoal.errors import Unavailable
from shoal.lifecycle import Effects, Job
from shoal.protocol import messages
from shoal.protocol.framing import FILE_CHUNK_BYTES, expect
from shoal.protocol.streams import MessageStream
from shoal.records.arrays import base_id
from shoal.records.jobs import WorkerId
from shoal.util import clock
from shoal.util.durability import sync

T = TypeVar("T")

# Seconds that a transfer may stand still. A worker that was only slow starts it again.
_STALL_TIMEOUT = 60.0
_CHECKPOINTS = "*.safetensors"


class CheckpointStore:
    """The checkpoint files of unfinished and of resumable jobs, in one directory for each job.

    A job may call `iterate` or `train` several times. Each call has its latest checkpoint, or its
    result once it has finished.
    """

    def __init__(self, root: Path, committer: Committer, *, durable: bool) -> None:
        self._root = root
        self._committer = committer
        self._cluster = committer.cluster
        self._durable = durable
        committer.listeners.append(self._delete_ended)

    def delete_leftovers(self) -> None:
        """Delete the partial uploads and ended jobs' files that a killed controller left behind."""
        for temporary in self._root.glob("*/draft-*"):
            temporary.unlink()
        for directory in self._root.glob("*"):
            if directory.name not in self._cluster.jobs:
                self._delete_files(directory.name, self._committer.store.job(directory.name))

    def delete_expired(self) -> None:
        """Delete the files of the jobs whose records have been deleted."""
        store = self._committer.store
        known = {*self._cluster.jobs, *map(str, store.job_numbers(store.last_job_number()))}
        for directory in self._root.glob("*"):
            if base_id(directory.name) not in known:
                shutil.rmtree(directory, ignore_errors=True)

    @contextmanager
    def inherited(self, job: str, earlier: str | None) -> Iterator[None]:
        """Give a new job the checkpoints of an `earlier` one, and undo that if the block raises.

        They are hard links, which is safe because a checkpoint is replaced and never rewritten.
        """
        files = list((self._root / earlier).glob(_CHECKPOINTS)) if earlier else []
        directory = self._root / job
        try:
            if files:
                self._link(files, directory)
            yield
        except BaseException:
            with suppress(OSError):
                for file in files:
                    (directory / file.name).unlink(missing_ok=True)
                directory.rmdir()
            raise

    def _link(self, files: list[Path], directory: Path) -> None:
        try:
            directory.mkdir(exist_ok=True)
            for file in files:
                (directory / file.name).hardlink_to(file)
            self._sync(directory)
            self._sync(self._root)
        except OSError as error:
            raise Unavailable(f"the controller cannot store the checkpoints: {error}") from None

    async def receive(
        self, worker: WorkerId, put: messages.PutCheckpoint, stream: MessageStream
    ) -> None:
        """Receive a checkpoint or a result from a worker, store it atomically, and reply.

        A stale one is read and discarded. Its sender learns what it missed from the next membership
        update.
        """
        is_final = put.commit is not None
        target = self._path(worker.job, put.call, is_final)
        temporary = None
        try:
            if put.size:
                temporary = await self._receive_temporary(target.parent, put.size, stream)
            if self._cluster.from_workers.accepts_checkpoint(
                worker, put.call, put.rounds, is_final
            ):
                if temporary is not None:
                    temporary.replace(target)
                    self._sync(target.parent)
                self._cluster.from_workers.saved(clock.now(), worker.job, put.rounds, put.commit)
                await self._committer.committed()
                if is_final:
                    self._path(worker.job, put.call, is_final=False).unlink(missing_ok=True)
        except ConnectionError:
            raise
        except (OSError, Unavailable) as error:
            stream.send(messages.Failed(f"the controller could not store it: {error}"))
        else:
            stream.send(messages.Accepted())
        finally:
            if temporary is not None:
                temporary.unlink(missing_ok=True)

    async def send(self, worker: WorkerId, call: int, stream: MessageStream) -> None:
        """Send a worker the result of its job's training call `call`, or its latest checkpoint."""
        leaders = self._cluster.jobs[worker.job].group.leaders
        leader = leaders[call] if 0 <= call < len(leaders) else None
        await send_file(self._path(worker.job, call, is_final=leader is not None), stream, leader)

    async def _receive_temporary(self, directory: Path, size: int, stream: MessageStream) -> Path:
        """Write `size` bytes from the stream to a new temporary file, and return its path."""
        temporary = None
        try:
            directory.mkdir(parents=True, exist_ok=True)
            descriptor, name = tempfile.mkstemp(dir=directory, prefix="draft-")
            temporary = Path(name)
            with open(descriptor, "wb") as file:
                while size > 0:
                    chunk = await _next_chunk(stream)
                    size -= len(chunk)
                    file.write(chunk)
            await asyncio.to_thread(self._sync, temporary)
        except BaseException as error:
            if temporary is not None:
                temporary.unlink(missing_ok=True)
            # Read the rest: the sender looks for an error reply only once it has sent everything.
            is_ours = isinstance(error, OSError) and not isinstance(error, ConnectionError)
            while size > 0 and is_ours:
                size -= len(await _next_chunk(stream))
            raise
        return temporary

    def _sync(self, path: Path) -> None:
        if self._durable:
            sync(path)

    def _path(self, job: str, call: int, is_final: bool) -> Path:
        return self._root / job / f"{'result' if is_final else 'state'}-{call}.safetensors"

    def _delete_ended(self, effects: Effects) -> None:
        for job in effects.jobs.values():
            if job.state.is_final and (job.group.generation or job.spec.bundle):
                self._delete_files(job.id, job)

    def _delete_files(self, job_id: str, record: Job | None) -> None:
        """Delete an ended job's files, except for the checkpoints of one that can be resumed."""
        directory = self._root / job_id
        if record is None or not record.is_resumable:
            shutil.rmtree(directory, ignore_errors=True)
            return
        for file in set(directory.glob("*")) - set(directory.glob(_CHECKPOINTS)):
            with suppress(OSError):
                file.unlink()


async def send_file(path: Path, stream: MessageStream, leader: int | None = None) -> None:
    """Send a file's size and then its chunks. A missing file is sent as size 0.

    For a training result, `leader` is the slot of the worker that led that training call.
    """
    try:
        file = path.open("rb")
    except FileNotFoundError:
        stream.send(messages.Download(0, leader))
        return
    with file:
        stream.send(messages.Download(os.fstat(file.fileno()).st_size, leader))
        while chunk := file.read(FILE_CHUNK_BYTES):
            stream.send(messages.FileChunk(), chunk)
            await _unless_stalled(stream.drain())


async def _next_chunk(stream: MessageStream) -> bytes:
    message, chunk = await _unless_stalled(stream.receive())
    expect(message, messages.FileChunk)
    return chunk


async def _unless_stalled(transfer: Awaitable[T]) -> T:
    """Wait for one step of a transfer. A frozen worker must not keep a file on the disk."""
    try:
        async with asyncio.timeout(_STALL_TIMEOUT):
            return await transfer
    except TimeoutError:
        raise ConnectionError("the transfer stalled") from None
