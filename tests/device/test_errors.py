"""The GPU communicator's errors for bad arguments, mismatches and failures, and its imports."""

import subprocess
import sys

import numpy as np
import pytest

from shoal.collective import Communicator
from shoal.device import DeviceCommunicator
from shoal.errors import InvalidArgument, Mismatch, PeerLost

CHUNK = 200


@pytest.mark.parametrize("ordinal", [-1, 0.5, "0", True, None])
def test_the_ordinal_must_be_a_whole_number_from_zero(ordinal):
    with pytest.raises(ValueError, match="device_ordinal must be"):
        DeviceCommunicator(ordinal, Communicator.alone())


@pytest.mark.parametrize("communicator", [None, "localhost:9091"])
def test_a_communicator_is_needed(communicator):
    with pytest.raises(ValueError, match="communicator must be"):
        DeviceCommunicator(0, communicator)


def test_a_chunk_must_hold_an_element_of_every_rank():
    with pytest.raises(InvalidArgument, match="chunk_bytes must be"):
        DeviceCommunicator(0, Communicator.alone(), chunk_bytes=3)


def test_ranks_that_disagree_all_raise_change_nothing_and_go_on(on_either, place):
    def rank(host):
        world, gpu = DeviceCommunicator(0, host, chunk_bytes=CHUNK), place()
        for name in ["allreduce", "reduce", "broadcast", "allgather", "reduce_scatter"]:
            # A chunk is 50 of these, so in every pair the first chunks would match.
            for shapes in [(50, 100), (100, 150), (150, 149), (0, 51), ((2, 60), (60, 2))]:
                a = gpu.put(np.full(shapes[host.rank], host.rank + 1, np.float32))
                with pytest.raises(Mismatch, match="disagree"):
                    getattr(world, name)(a)
                assert (gpu.get(a) == host.rank + 1).all()
        with pytest.raises(Mismatch, match=r"rank 1: allgatherv\(float64 of shape \(any, 3\)"):
            world.allgatherv(gpu.put(np.ones((6, 2 + host.rank))))
        with pytest.raises(Mismatch, match="in chunks of 400 bytes"):
            DeviceCommunicator(0, host, chunk_bytes=CHUNK << host.rank).allreduce(np.ones(100))
        return gpu.get(world.allreduce(gpu.put(np.ones(100)))).tolist()

    assert on_either(2, rank) == [[2.0] * 100] * 2


@pytest.mark.parametrize("length", [3, 300])
def test_a_refusal_reaches_the_other_rank(on_either, lazy_gpu, length):
    def rank(host):
        world, gpu = DeviceCommunicator(0, host, chunk_bytes=CHUNK), lazy_gpu()
        good, overlapping = gpu.put(np.ones(length)), gpu.put(np.ones(length))
        overlapping.memory = np.broadcast_to(1.0, length)
        for reason, a, op in [
            ("on GPU 1, but the communicator is for GPU 0", lazy_gpu(1).put(np.ones(3)), "sum"),
            ("no meaning for float64", good, "xor"),
            ("elements overlap", overlapping, "sum"),
            ("cannot view this list", [1.0], "sum"),
        ]:
            if host.rank:
                with pytest.raises(InvalidArgument, match=reason):
                    world.allreduce(a, op)
            else:
                with pytest.raises(Mismatch):
                    world.allreduce(good)
        return gpu.get(world.allreduce(good)).tolist()

    assert on_either(2, rank) == [[2.0] * length] * 2


def test_a_gpu_that_fails_between_chunks_ends_the_call_on_every_rank(on_ranks, lazy_gpu):
    def rank(host):
        world, gpu = DeviceCommunicator(0, host, chunk_bytes=CHUNK), lazy_gpu()
        a = world.allreduce(gpu.put(np.ones(500)))
        if host.rank:
            gpu.streams[1].upload = lambda *_: 1 / 0
        with pytest.raises(ZeroDivisionError if host.rank else PeerLost):
            world.allreduce(a)
        assert gpu.queued("download") == gpu.queued("upload") == 0
        with pytest.raises(PeerLost, match="cannot be used since allreduce failed"):
            world.barrier()

    on_ranks(2, rank)


ONLY = """
import sys

class Only:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] not in {*sys.stdlib_module_names, "shoal", *sys.argv[1:]}:
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Only())
import ml_dtypes, numpy
from shoal.collective import Communicator
from shoal.device import DeviceCommunicator

world = DeviceCommunicator(0, Communicator.alone(), chunk_bytes=64)
assert world.allgatherv(numpy.ones(99, ml_dtypes.bfloat16))[1] == [99]
if "grpc" in sys.argv:
    from shoal.federated import FederatedCommunicator, FederatedServer

    with FederatedServer(1, insecure=True) as server:
        FederatedCommunicator(1, 0, server.address, insecure=True).barrier()
"""


@pytest.mark.parametrize(
    "more", [[], ["grpc", "google", "typing_extensions"]], ids=["device", "federated"]
)
def test_few_packages_are_needed(more):
    subprocess.run([sys.executable, "-c", ONLY, "numpy", "ml_dtypes", *more], check=True)
