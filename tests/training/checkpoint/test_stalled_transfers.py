"""Transfers of checkpoints between the controller and a worker that stops halfway."""

import asyncio
import socket
from types import SimpleNamespace

import pytest
from support.cli import TIMEOUT

from shoal.controller.storage import checkpoints
from shoal.protocol import framing, messages
from shoal.protocol.streams import MessageStream
from shoal.records.jobs import WorkerId


@pytest.fixture
def stall(monkeypatch):
    """Run a transfer with a worker that sends one chunk, and then neither sends nor reads."""
    monkeypatch.setattr(checkpoints, "_STALL_TIMEOUT", 0.05)

    async def run(transfer):
        ours, workers = socket.socketpair()
        with workers:
            workers.sendall(framing.pack(messages.FileChunk(), b"half"))
            stream = MessageStream(*await asyncio.open_connection(sock=ours))
            with pytest.raises(ConnectionError, match="stalled"):
                await asyncio.wait_for(transfer(stream), TIMEOUT)
            stream.abort()

    return lambda transfer: asyncio.run(run(transfer))


def test_a_stalled_upload_ends_and_leaves_no_file(tmp_path, stall):
    committer = SimpleNamespace(cluster=None, listeners=[])
    store = checkpoints.CheckpointStore(tmp_path, committer, durable=False)
    put = messages.PutCheckpoint(0, 1, 8, None)
    stall(lambda stream: store.receive(WorkerId("job", 0, 0), put, stream))
    assert list((tmp_path / "job").iterdir()) == []


def test_a_stalled_download_ends(tmp_path, stall):
    (path := tmp_path / "checkpoint").write_bytes(bytes(8 << 20))
    stall(lambda stream: checkpoints.send_file(path, stream))
