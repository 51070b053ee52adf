"""Fixtures that run ranks as threads, with arrays on the host, a real GPU or a stand-in GPU.

The stand-in GPU does nothing when work is queued. Work runs only once the host waits for it, or for
something that waits for it, so a missing wait gives a wrong result every time.
"""

from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from shoal.collective import Communicator, Interrupt, Listener, connect
from shoal.device import libraries

JUNK = 0xA5


class LazyStream:
    """A stand-in CUDA stream, whose queued work runs only when something waits for it."""

    def __init__(self):
        self.queue, self.done = deque(), 0

    def record(self):
        goal = self.done + len(self.queue)
        return SimpleNamespace(synchronize=lambda: self.run_until(goal))

    def run_until(self, goal):
        while self.done < goal:
            self.queue.popleft()[1]()
            self.done += 1

    def wait(self, event):
        self.queue.append(("wait", event.synchronize))

    def kernel(self, target, source):
        self.queue.append(("kernel", lambda: np.copyto(target, source)))

    def download(self, source, target):
        self.queue.append(("download", lambda: np.copyto(target, source.memory)))

    def upload(self, source, target):
        self.queue.append(("upload", lambda: np.copyto(target.memory, source)))


class LazyArray:
    """An array on the stand-in GPU, backed by NumPy."""

    def __init__(self, gpu, memory):
        self.gpu, self.memory, self.shape = gpu, memory, memory.shape

    def __dlpack_device__(self):
        return 2, self.gpu.ordinal

    def __len__(self):
        return len(self.memory)

    def __getitem__(self, index):
        return LazyArray(self.gpu, self.memory[index])


class LazyGpu:
    """A stand-in GPU that defers all work. `put` and `get` copy a test's arrays to and from it."""

    def __init__(self, ordinal=0):
        self.ordinal, self.stream = ordinal, LazyStream()
        self.streams, self.pinned_bytes = [], []

    def __call__(self, ordinal):
        return self

    def put(self, values):
        array = self.empty(values.shape, SimpleNamespace(memory=values))
        self.stream.kernel(array.memory, values.copy())
        return array

    def get(self, array):
        self.stream.record().synchronize()
        return array.memory.copy()

    def queued(self, kind):
        return sum(name == kind for stream in self.streams for name, _ in stream.queue)

    def selected(self):
        return nullcontext()

    def current_stream(self):
        return self.stream

    def new_stream(self):
        self.streams.append(LazyStream())
        return self.streams[-1]

    def pinned(self, nbytes):
        self.pinned_bytes.append(nbytes)
        return np.full(nbytes, JUNK, np.uint8)

    def view(self, a):
        return a, a.memory.dtype, a.memory.strides

    def empty(self, shape, like):
        array = LazyArray(self, np.empty(shape, like.memory.dtype))
        # As with a real pool, work that is still queued may be using this memory.
        raw = self.bytes_of(array).memory
        raw[...] = JUNK
        self.stream.kernel(raw, JUNK)
        return array

    def contiguous(self, a):
        if a.memory.flags.c_contiguous:
            return a
        packed = self.empty(a.shape, a)
        self.assign(packed, a)
        return packed

    def bytes_of(self, contiguous):
        return LazyArray(self, contiguous.memory.reshape(-1).view(np.uint8))

    def assign(self, target, source):
        self.stream.kernel(target.memory, source.memory)


def host():
    return SimpleNamespace(put=np.array, get=np.array)


def cupy_gpu():
    cupy = pytest.importorskip("cupy", reason="needs CuPy and a GPU")
    if not cupy.cuda.is_available():
        pytest.skip("needs a GPU")
    return SimpleNamespace(put=cupy.array, get=lambda a: a.get())


def torch_gpu():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return SimpleNamespace(put=lambda a: torch.tensor(a).cuda(), get=lambda a: a.cpu().numpy())


@pytest.fixture
def lazy_gpu(monkeypatch):
    """A factory of stand-in GPUs, one for each rank."""
    monkeypatch.setattr(libraries, "gpu_library", lambda a: a.gpu)
    return LazyGpu


@pytest.fixture(params=["stand-in", "host", "cupy", "torch"])
def place(request):
    """A factory of objects whose `put` and `get` copy arrays to and from each kind of device."""
    if request.param == "stand-in":
        return request.getfixturevalue("lazy_gpu")
    make = {"host": host, "cupy": cupy_gpu, "torch": torch_gpu}[request.param]
    make()
    return make


def in_threads(size, function):
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(function, range(size)))


@pytest.fixture
def on_ranks():
    """A function that runs `function(communicator)` on `size` threads connected by TCP."""

    def run(size, function):
        listeners = [Listener("127.0.0.1", b"secret", shared_memory=False) for _ in range(size)]
        peers = [listener.endpoint for listener in listeners]

        def rank(r):
            mesh = connect(listeners[r], r, peers, generation=0, interrupt=Interrupt(), timeout=20)
            world = Communicator(mesh)
            try:
                return function(world)
            finally:
                world.close()
                listeners[r].close()

        return in_threads(size, rank)

    return run


@pytest.fixture
def on_parties():
    """A function that runs `function(communicator)` on `size` parties of a federated server."""
    from shoal.federated import FederatedCommunicator, FederatedServer

    def run(size, function):
        def rank(r):
            with FederatedCommunicator(size, r, server.address, insecure=True) as party:
                return function(party)

        with FederatedServer(size, insecure=True, round_timeout=20) as server:
            return in_threads(size, rank)

    return run


@pytest.fixture(params=["on_ranks", "on_parties"])
def on_either(request):
    return request.getfixturevalue(request.param)
