"""The GPU communicator with PyTorch and CuPy arrays. Some tests run on CPU tensors, too."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from shoal.collective import Communicator
from shoal.collective.dtypes import dtype_named
from shoal.device import DeviceCommunicator, communicator
from shoal.errors import InvalidArgument

torch = pytest.importorskip("torch")

LARGE = 3_000_000  # float32: three chunks
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def cupy():
    cupy = pytest.importorskip("cupy", reason="needs CuPy and a GPU")
    if not cupy.cuda.is_available():
        pytest.skip("needs a GPU")
    return cupy


@pytest.fixture
def torch_layer_on_the_cpu(monkeypatch):
    from shoal.device.on_torch import TorchDevice

    class OnCpu(TorchDevice):
        def selected(self):
            return nullcontext()

        def pinned(self, nbytes):
            return np.empty(nbytes, np.uint8)

    stream = mock.create_autospec(torch.cuda.Stream, instance=True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(communicator, "library_for", lambda a, ordinal: OnCpu)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("torch_layer_on_the_cpu")
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


def test_tensors_of_every_kind(on_either, device):
    def tensors():
        grid = torch.arange(120.0, device=device).reshape(12, 10)
        yield from (grid.to(t, copy=True) for t in (torch.bfloat16, torch.int16, torch.complex64))
        yield from (grid.clone()[index] for index in [(0, 1), np.s_[:0], np.s_[1:2, 3], np.s_[3:]])
        yield from (grid.clone().T, torch.nn.Parameter(grid.clone()))
        with torch.inference_mode():
            frozen = grid.clone()
        yield frozen

    def rank(host):
        world = DeviceCommunicator(0, host, chunk_bytes=200)
        for a in tensors():
            before = a.detach().clone()
            torch.testing.assert_close(world.allgather(a), torch.stack([before] * 2))
            assert world.allreduce(a) is a
            assert torch.equal(a, before * 2)
        flags = torch.tensor([host.rank == 0, False], device=device)
        assert world.allreduce(flags, "or").tolist() == [True, False]

    on_either(2, rank)


def test_tensors_that_cannot_be_copied_as_they_are(device):
    world, ones = DeviceCommunicator(0, Communicator.alone()), torch.ones(4, device=device)
    for reason, a in [
        ("layout", ones.to_sparse()),
        ("conjugate", (ones * 1j).conj()),
        ("negative bit", (ones * 1j).conj().imag),
        ("float8", ones.to(torch.float8_e5m2)),
        ("overlap", ones.expand(2, 4)),
    ]:
        with pytest.raises(InvalidArgument, match=reason):
            world.allreduce(a)


def test_cpu_tensors_need_no_gpu(on_ranks):
    def rank(host):
        world = DeviceCommunicator(0, host, chunk_bytes=200)
        return [world.allreduce(torch.ones(n, dtype=torch.bfloat16)).sum().item() for n in (3, 128)]

    assert on_ranks(2, rank) == [[6, 256]] * 2


@needs_gpu
@pytest.mark.parametrize("length", [5, LARGE])
def test_a_call_follows_the_current_torch_stream(on_either, length):
    def rank(host):
        with torch.cuda.stream(torch.cuda.Stream()):
            a = torch.zeros(length, device="cuda")
            torch.cuda._sleep(200_000_000)
            a += 1
            return DeviceCommunicator(0, host).allreduce(a).eq(2).all().item()

    assert on_either(2, rank) == [True, True]


@pytest.mark.parametrize("length", [5, LARGE])
def test_a_call_follows_the_current_cupy_stream(cupy, on_either, length):
    slow = "long long t = clock64(); while (clock64() - t < 20000000) {} y = 1"
    fill_slowly = cupy.ElementwiseKernel("", "float32 y", slow, "fill_slowly")

    def rank(host):
        with cupy.cuda.Stream(non_blocking=True):
            a = cupy.zeros(length, "float32")
            fill_slowly(a)
            return bool((DeviceCommunicator(0, host).allreduce(a) == 2).all())

    assert on_either(2, rank) == [True, True]


def test_cupy_arrays_of_every_kind(cupy, on_either):
    def arrays():
        grid = np.arange(120.0).reshape(12, 10)
        types = dtype_named("bfloat16"), "uint16", "complex64"
        yield from (cupy.array(grid.astype(dtype)) for dtype in types)
        cuts = (0, 1), np.s_[:0], np.s_[1:2, 3], np.s_[3:], np.s_[::-1, ::-2]
        yield from (cupy.array(grid)[cut] for cut in cuts)
        yield from (cupy.array(grid).T, cupy.array(grid.astype(types[0]))[:, ::3])
        managed = cupy.ndarray(grid.shape, grid.dtype, cupy.cuda.malloc_managed(grid.nbytes))
        managed.set(grid)
        yield managed

    def rank(host):
        world = DeviceCommunicator(0, host, chunk_bytes=200)
        for a in arrays():
            before = a.get()
            assert_array_equal(world.allgather(a).get(), np.stack([before] * 2), strict=True)
            assert world.allreduce(a) is a
            assert_array_equal(a.get(), before + before, strict=True)

    on_either(2, rank)


@needs_gpu
def test_ranks_of_different_libraries_work_together(cupy, on_either):
    def foreign(a):
        methods = {name: getattr(a, name) for name in ("__dlpack__", "__dlpack_device__")}
        return SimpleNamespace(**methods)

    def rank(host):
        world = DeviceCommunicator(0, host)
        tensor = torch.arange(LARGE, device="cuda")
        a = [tensor, cupy.arange(LARGE), np.arange(LARGE), foreign(tensor)][host.rank]
        gathered = world.allgather(world.allreduce(a))
        assert_array_equal(cupy.asarray(gathered).get(), [4 * np.arange(LARGE)] * 4)
        return type(gathered)

    assert on_either(4, rank) == [torch.Tensor, cupy.ndarray, np.ndarray, cupy.ndarray]
