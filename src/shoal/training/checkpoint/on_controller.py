"""The saves and results that a worker keeps with the controller."""

import tempfile
from functools import partial
from pathlib import Path

from shoal.errors import CheckpointError
from shoal.protocol import messages
from shoal.protocol.blocking import Channel
from shoal.protocol.framing import PIECE_BYTES
from shoal.protocol.handshake import unless_refused
from shoal.records.membership import Commit
from shoal.training.checkpoint.file_format import read_checkpoint, write_checkpoint
from shoal.training.controller_client import ControllerClient
from shoal.training.replica import Snapshot, StateSignature


class ControllerCheckpoints:
    """Files pass through the worker's scratch folder, so a transfer takes no memory."""

    def __init__(self, link: ControllerClient, call: int, identity: StateSignature) -> None:
        self._link = link
        self._call = call
        self._identity = identity

    def write(self, snapshot: Snapshot, commit: Commit | None = None) -> None:
        with tempfile.TemporaryDirectory(dir=self._link.place.scratch) as scratch:
            path = Path(scratch, "save")
            write_checkpoint(path, self._call, self._identity, snapshot)
            put = messages.PutCheckpoint(
                self._call, snapshot.stamp.rounds, path.stat().st_size, commit
            )
            self._link.request(partial(_upload, put, path))

    def note_saved_elsewhere(self, rounds: int) -> None:
        self._link.request(partial(_upload, messages.PutCheckpoint(self._call, rounds, 0), None))

    def read(self, generation: int) -> tuple[Snapshot | None, int | None]:
        """The call's result and its leader or, before it is committed, its latest save."""
        with tempfile.TemporaryDirectory(dir=self._link.place.scratch) as scratch:
            path = Path(scratch, "save")
            save = self._link.request(partial(_download, self._call, path))
            if not save.size:
                return None, save.leader
            name = f"the job's save of call {self._call}"
            return read_checkpoint(path, name, self._call, self._identity, generation), save.leader


def _upload(put: messages.PutCheckpoint, path: Path | None, channel: Channel) -> None:
    channel.send(put)
    if path is not None:
        with path.open("rb") as file:
            while piece := file.read(PIECE_BYTES):
                channel.send(messages.FileChunk(), piece)
    if isinstance(answer := unless_refused(channel.receive()[0]), messages.Failed):
        raise CheckpointError(answer.reason)


def _download(call: int, path: Path, channel: Channel) -> messages.Download:
    with path.open("wb") as file:
        return channel.download(messages.GetCheckpoint(call), file)
