"""A mesh's sends, receives and broadcasts, over shared memory and TCP."""

import ml_dtypes
import numpy as np
import pytest

from shoal.collective.transport.shared_segment import SLOTS, slot_bytes_for


def transports(here):
    return [peer != here.rank and here.mesh.shares_memory_with(peer) for peer in range(here.size)]


def test_memory_is_shared_exactly_within_a_machine(gang):
    for ours, row in zip(gang.peers, gang.run(transports), strict=True):
        near = [
            ours.machine != "" and peer != ours and peer.host == ours.host for peer in gang.peers
        ]
        assert row == near


def stream(here):
    """Send interleaved arrays and messages of all sizes from rank 0, and check each one."""
    mesh = here.mesh
    slot = slot_bytes_for(max(map(len, mesh.hosts)))
    lengths = [0, 1, 7, 16_370, 16_376, 16_380, slot - 8, slot - 7, slot, 3_000_001, *range(20)]
    for length in lengths:
        data = np.random.default_rng(length).bytes(length)
        sent = np.frombuffer(data, np.uint8)
        if here.rank == 0:
            for peer in range(1, here.size):
                mesh.send_message(peer, data)
                mesh.send(peer, sent)
        else:
            assert mesh.recv_message(0) == data
            got = np.empty_like(sent)
            mesh.recv_into(0, got)
            assert got.tobytes() == data


def test_arrays_and_messages_arrive_in_order(gang):
    gang.run(stream)


def subtract(here, length, dtype):
    theirs, left = np.random.default_rng(0).integers(100, size=(2, length)).astype(dtype)
    if here.rank == 1:
        here.mesh.send(0, theirs)
        here.mesh.send(0, theirs)
    elif here.rank == 0:
        expected, out = left - theirs, np.empty_like(left)
        here.mesh.recv_combine(1, left, out, np.subtract)
        assert np.array_equal(out, expected)
        here.mesh.recv_combine(1, left, left, np.subtract)
        assert np.array_equal(left, expected)


@pytest.mark.parametrize("length", [0, 5, 300_001])
def test_combining_keeps_the_order_of_operands(gang, length):
    for dtype in (np.float64, ml_dtypes.bfloat16):
        gang.run(subtract, length, dtype)


def broadcast_from_each(here):
    for root in range(here.size):
        for length in (0, 3, 300_001):
            expected = np.arange(length) + root
            a = expected.copy() if here.rank == root else np.zeros_like(expected)
            here.mesh.broadcast(a, root)
            assert np.array_equal(a, expected)
            data = expected.tobytes()
            assert here.mesh.broadcast_message(data if here.rank == root else None, root) == data


def test_broadcasts_from_every_root(gang):
    gang.run(broadcast_from_each)


@pytest.mark.parametrize("ranks", [2, 3, 8, 32, 64])
def test_shared_memory_per_rank_is_bounded(ranks):
    assert (ranks - 1) * SLOTS * slot_bytes_for(ranks) <= 8 << 20
