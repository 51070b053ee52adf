"""Checkpoints and final results that a worker stores on the controller."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from shoal.errors import CheckpointError
from shoal.protocol import messages
from shoal.protocol.blocking import Channel
from shoal.protocol.framing import FILE_CHUNK_BYTES
from shoal.protocol.handshake import unless_refused
from shoal.records.membership import Commit
from shoal.training.checkpoint.file_format import (
    read_checkpoint,
    read_reference,
    write_checkpoint,
    write_reference,
)
from shoal.training.controller_client import ControllerClient
from shoal.training.replica import Snapshot, StateSignature


class Stored(NamedTuple):
    """What the controller has of one call."""

    snapshot: Snapshot | None
    checksum: str | None  # of a result that is in the `checkpoint=` directory instead
    leader: int | None  # the slot that led the call, once it is committed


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
        self._put(
            lambda file: write_checkpoint(file, self._call, self._signature, snapshot),
            snapshot.version.rounds,
            commit,
        )

    def report_saved_in_directory(self, rounds: int, commit: Commit | None = None) -> None:
        """Tell the controller how many iterations the `checkpoint=` directory has."""
        put = messages.PutCheckpoint(self._call, rounds, 0, commit)
        self._client.request(partial(_upload, put, None))

    def commit_in_directory(self, checksum: str, commit: Commit) -> None:
        """Commit a result that is in the `checkpoint=` directory, and upload only its checksum."""
        try:
            self._put(lambda file: write_reference(file, checksum), commit.rounds, commit)
        except (OSError, CheckpointError):  # the result is safe, so a lack of room is no failure
            self.report_saved_in_directory(commit.rounds, commit)

    def read(self, generation: int) -> Stored:
        """Download the call's result or, before it is committed, its latest checkpoint."""
        with tempfile.TemporaryDirectory(dir=self._client.env.restored_scratch()) as scratch:
            path = Path(scratch, "save")
            download = self._client.request(partial(_download, self._call, path))
            checksum = read_reference(path)
            if checksum or not download.size:
                return Stored(None, checksum, download.leader)
            name = f"the job's checkpoint of call {self._call}"
            snapshot = read_checkpoint(path, name, self._call, self._signature, generation)
            return Stored(snapshot, None, download.leader)

    def _put(self, fill: Callable[[BinaryIO], None], rounds: int, commit: Commit | None) -> None:
        with tempfile.TemporaryDirectory(dir=self._client.env.restored_scratch()) as scratch:
            path = Path(scratch, "save")
            with path.open("wb") as file:
                fill(file)
            put = messages.PutCheckpoint(self._call, rounds, path.stat().st_size, commit)
            self._client.request(partial(_upload, put, path))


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
