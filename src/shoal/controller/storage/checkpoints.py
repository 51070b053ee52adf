"""The saves and results that jobs keep with the controller. It never looks inside them."""

import asyncio
import os
import shutil
import tempfile
import time
from pathlib import Path

from shoal.controller.storage.committer import Committer
from shoal.errors import Unavailable
from shoal.lifecycle import Effects
from shoal.protocol import messages
from shoal.protocol.framing import PIECE_BYTES, expect
from shoal.protocol.streams import MessageStream
from shoal.records.jobs import WorkerId
from shoal.util.durability import sync


class CheckpointStore:
    def __init__(self, root: Path, committer: Committer, *, durable: bool) -> None:
        self._root = root
        self._committer = committer
        self._cluster = committer.cluster
        self._durable = durable
        committer.listeners.append(self._forget_ended)

    def sweep(self) -> None:
        """Remove what a controller that was killed left behind."""
        for draft in self._root.glob("*/draft-*"):
            draft.unlink()
        for folder in self._root.glob("*"):
            if folder.name not in self._cluster.jobs:
                shutil.rmtree(folder, ignore_errors=True)

    async def receive(
        self, worker: WorkerId, put: messages.PutCheckpoint, stream: MessageStream
    ) -> None:
        """A stale save is read and dropped. Its sender learns from the view what it missed."""
        is_final = put.commit is not None
        target = self._path(worker.job, put.call, is_final)
        draft = None
        try:
            if put.size:
                draft = await self._receive_draft(target.parent, put.size, stream)
            if self._cluster.accepts_checkpoint(worker, put.call, put.rounds, is_final):
                if draft is not None:
                    draft.replace(target)
                    self._sync(target.parent)
                self._cluster.saved(time.time(), worker.job, put.rounds, put.commit)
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
            if draft is not None:
                draft.unlink(missing_ok=True)

    async def send(self, worker: WorkerId, call: int, stream: MessageStream) -> None:
        leaders = self._cluster.jobs[worker.job].group.leaders
        leader = leaders[call] if 0 <= call < len(leaders) else None
        await send_file(self._path(worker.job, call, is_final=leader is not None), stream, leader)

    async def _receive_draft(self, folder: Path, size: int, stream: MessageStream) -> Path:
        draft = None
        try:
            folder.mkdir(parents=True, exist_ok=True)
            descriptor, name = tempfile.mkstemp(dir=folder, prefix="draft-")
            draft = Path(name)
            with open(descriptor, "wb") as file:
                while size > 0:
                    piece = await _next_piece(stream)
                    size -= len(piece)
                    file.write(piece)
            await asyncio.to_thread(self._sync, draft)
        except BaseException as error:
            if draft is not None:
                draft.unlink(missing_ok=True)
            # The sender listens for the reason only once it has sent everything.
            while size > 0 and isinstance(error, OSError):
                size -= len(await _next_piece(stream))
            raise
        return draft

    def _sync(self, path: Path) -> None:
        if self._durable:
            sync(path)

    def _path(self, job: str, call: int, is_final: bool) -> Path:
        return self._root / job / f"{'result' if is_final else 'state'}-{call}.safetensors"

    def _forget_ended(self, effects: Effects) -> None:
        for job in effects.jobs.values():
            if job.state.is_final and (job.group.generation or job.spec.bundle):
                shutil.rmtree(self._root / job.id, ignore_errors=True)


async def send_file(path: Path, stream: MessageStream, leader: int | None = None) -> None:
    try:
        file = path.open("rb")
    except FileNotFoundError:
        stream.send(messages.Download(0, leader))
        return
    with file:
        stream.send(messages.Download(os.fstat(file.fileno()).st_size, leader))
        while piece := file.read(PIECE_BYTES):
            stream.send(messages.FileChunk(), piece)
            await stream.drain()


async def _next_piece(stream: MessageStream) -> bytes:
    message, piece = await stream.receive()
    expect(message, messages.FileChunk)
    return piece
