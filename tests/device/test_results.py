"""The GPU communicator's results at sizes around a chunk, and its use of streams and buffers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from shoal.collective import Communicator
from shoal.collective.dtypes import dtype_named
from shoal.device import DeviceCommunicator

CHUNK = 200  # bytes; no multiple of most rows or elements


def values(rank, shape, dtype="float32"):
    return np.asarray(np.random.default_rng(rank).integers(0, 40, shape)).astype(dtype_named(dtype))


def same(got, expected):
    assert_array_equal(got, expected, strict=True)


def check_every_collective(world, gpu, shape, dtype):
    rank, size = world.rank, world.size
    every = np.stack([values(r, shape, dtype) for r in range(size)])
    mine, total = every[rank, ...], every.sum(axis=0).astype(every.dtype)
    a = gpu.put(mine)
    assert world.allreduce(a) is a
    same(gpu.get(a), total)
    same(gpu.get(world.reduce(gpu.put(mine), root=1)), total if rank == 1 else mine)
    same(gpu.get(world.broadcast(gpu.put(mine), root=size - 1)), every[-1])
    same(gpu.get(world.allgather(gpu.put(mine))), every)
    if shape:
        same(gpu.get(world.reduce_scatter(gpu.put(mine))), np.array_split(total, size)[rank])
        pieces = [every[r, : shape[0] * r // (size - 1)] for r in range(size)]
        joined, lengths = world.allgatherv(gpu.put(pieces[rank]))
        same(gpu.get(joined), np.concatenate(pieces))
        assert lengths == [len(piece) for piece in pieces]
    world.barrier()


def test_two_parties_sum_and_gather_through_the_federated_server(on_parties, place):
    def party(federated):
        world, gpu = DeviceCommunicator(0, federated), place()
        same(gpu.get(world.allreduce(gpu.put(np.arange(3.0)))), np.array([0.0, 2.0, 4.0]))
        joined, lengths = world.allgatherv(gpu.put(np.arange(world.rank + 2)))
        return gpu.get(joined).tolist(), lengths

    assert on_parties(2, party) == [([0, 1, 0, 1, 2], [2, 3])] * 2


def test_every_collective_at_sizes_around_a_chunk(on_ranks, place):
    def rank(host):
        world, gpu = DeviceCommunicator(0, host, chunk_bytes=CHUNK), place()
        for shape in [(), (0,), (4, 0), (1,), (16,), (17,), (50,), (51,), (250,), (37, 3), (2, 70)]:
            check_every_collective(world, gpu, shape, "float32")
        for dtype in ["int8", "float16", "int64", "complex128"]:
            check_every_collective(world, gpu, (211,), dtype)

    on_ranks(3, rank)


def test_ranks_with_and_without_a_gpu_work_together(on_either, lazy_gpu):
    class Host:
        put = get = staticmethod(np.array)

    def rank(host):
        world = DeviceCommunicator(0, host, chunk_bytes=CHUNK)
        gpu = lazy_gpu() if host.rank else Host
        for shape, dtype in [((3,), "int32"), ((47, 3), "bfloat16"), ((101,), "float64")]:
            check_every_collective(world, gpu, shape, dtype)

    on_either(2, rank)


@pytest.mark.parametrize("rows", [4, 120])
def test_a_strided_array_is_changed_in_place_and_its_gaps_are_not(on_ranks, place, rows):
    def rank(host):
        world, gpu = DeviceCommunicator(0, host, chunk_bytes=CHUNK), place()
        expected = values(host.rank, (rows, 4))
        a = gpu.put(expected)
        every = np.stack([values(r, (rows, 4))[::2, 1:] for r in range(2)])
        same(gpu.get(world.allgather(a[::2, 1:])), every)
        world.allreduce(a[::2, 1:], "max")
        expected[::2, 1:] = every.max(axis=0)
        same(gpu.get(a), expected)

    on_ranks(2, rank)


class Watched(Communicator):
    """A communicator that calls `watch` with each chunk that it is about to reduce."""

    def allreduce(self, a, op="sum"):
        self.watch(a)
        return super().allreduce(a, op)

    def reduce_scatter(self, a, op="sum"):
        self.watch(a)
        return super().reduce_scatter(a, op)


def test_copies_in_both_directions_are_under_way_while_the_host_reduces(lazy_gpu):
    gpu, host, seen = lazy_gpu(), Watched.alone(), []
    host.watch = lambda _: seen.append((gpu.queued("download"), gpu.queued("upload")))
    DeviceCommunicator(0, host, chunk_bytes=CHUNK).allreduce(gpu.put(np.ones(5 * CHUNK, np.uint8)))
    assert seen[:4] == [(1, 0), (1, 1), (1, 1), (1, 1)]
    assert len(seen) == 5
    assert gpu.queued("download") == gpu.queued("upload") == 0


def test_three_pinned_buffers_and_two_streams_serve_every_call(lazy_gpu):
    gpu, world = lazy_gpu(), DeviceCommunicator(0, Communicator.alone(), chunk_bytes=CHUNK)
    for length in (1, 1000, 3, 5000):
        same(gpu.get(world.allgather(gpu.put(np.arange(length))))[0], np.arange(length))
    assert gpu.pinned_bytes == [CHUNK] * 3
    assert len(gpu.streams) == 2


def test_padding_carries_no_earlier_data_to_other_ranks(on_ranks, lazy_gpu):
    def rank(host):
        host.__class__, gpu, sent = Watched, lazy_gpu(), set()
        host.watch = lambda a: sent.update(a.ravel().tolist())
        world = DeviceCommunicator(0, host, chunk_bytes=CHUNK)
        world.reduce_scatter(gpu.put(np.ones((3, 300), np.uint8)))
        return sent

    assert on_ranks(2, rank) == [{0, 1}] * 2
