"""Checkpoints and final results that a worker stores on the controller."""

import tempfile
from functools import partial
from pathlib import Path

from shoal.errors import CheckpointError
from shoal.protocol import messages
from shoal.protocol.blocking import Channel
from shoal.protocol.framing import FILE_CHUNK_BYTES
from shoal.protocol.handshake import unless_refused
from shoal.records.membership import Commit
from shoal.training.checkpoint.file_format import read_checkpoint, write_checkpoint
from shoal.training.controller_client import ControllerClient
from shoal.training.replica import Snapshot, StateSignature


class ControllerCheckpoints:
    """Uploads and downloads the checkpoints and the result of one `iterate` or `train` call.

    Files pass through the worker's scratch directory, so a transfer takes no memory.
    """

    def __init__(self, client: ControllerClient, call: int, signature: StateSignature) -> None:
        self._client = client
        self._call = call
        self._signature = signature

    def write(self, snapshot: Snapshot, commit: Commit | None = None) -> None:
        """Upload a checkpoint. With `commit`, it is the call's final result."""
        with tempfile.TemporaryDirectory(dir=self._client.env.restored_scratch()) as scratch:
            path = Path(scratch, "save")
            write_checkpoint(path, self._call, self._signature, snapshot)
            put = messages.PutCheckpoint(
                self._call, snapshot.version.rounds, path.stat().st_size, commit
            )
            self._client.request(partial(_upload, put, path))

    def report_saved_in_directory(self, rounds: int) -> None:
        """Tell the controller how many iterations the `checkpoint=` directory has."""
        self._client.request(partial(_upload, messages.PutCheckpoint(self._call, rounds, 0), None))

    def read(self, generation: int) -> tuple[Snapshot | None, int | None]:
        """Download the call's final state, and return it with the slot of its leader.

        Before the call is committed, the state is its latest checkpoint, if there is one.
        """
        with tempfile.TemporaryDirectory(dir=self._client.env.restored_scratch()) as scratch:
            path = Path(scratch, "save")
            download = self._client.request(partial(_download, self._call, path))
            if not download.size:
                return None, download.leader
            name = f"the job's checkpoint of call {self._call}"
            return read_checkpoint(
                path, name, self._call, self._signature, generation
            ), download.leader


def _upload(put: messages.PutCheckpoint, path: Path | None, channel: Channel) -> None:
    channel.send(put)
    if path is not None:
        with path.open("rb") as file:
            while piece := file.read(FILE_CHUNK_BYTES):
                channel.send(messages.FileChunk(), piece)
    if isinstance(answer := unless_refused(channel.receive()[0]), messages.Failed):
        raise CheckpointError(answer.reason)


def _download(call: int, path: Path, channel: Channel) -> messages.Download:
    with path.open("wb") as file:
        return channel.download(messages.GetCheckpoint(call), file)
