"""A `torch.distributed` group for one generation, whose waits end when a peer is lost.

It is a bare backend, which torch's default group knows nothing of. Neither backend can be trusted
to notice a lost peer: NCCL may spin for ever, and Gloo ignores `abort`. So no call here blocks on
a transfer, and a thread that watches shoal's own connections aborts the backend and releases it.
"""

import atexit
import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from shoal.errors import PeerLost
from shoal.torch.loop.planes.store import MeshStore
from shoal.training.worker_group import WorkerGroup

# The controller decides when a peer is too slow, and not the backend.
_NEVER = timedelta(days=7)
_WATCH_SECONDS = 0.05
_SHORTEST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 20e-6, 5e-3
# How long after a backend's error a peer's death may still show, and explain it.
_BLAME_SECONDS = 5.0
_EXIT_SECONDS = 10.0
# Otherwise torch's threads end the process after an error, and poll the store.
_NCCL_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
}


class ProcessGroup:
    """The backend `name` among a group's workers. It closes with their mesh, or when one leaves."""

    # Why a backend failed in this process while all its peers lived.
    faults: ClassVar[dict[str, str]] = {}

    def __init__(self, name: str, group: WorkerGroup, device: torch.device) -> None:
        self.store = MeshStore()
        self._name, self._group, self._device = name, group, device
        self._backend: Any = None
        self._pending: tuple[Any, ...] = ()  # an unfinished transfer, and its tensors
        self._in_use, self._owner = threading.Lock(), os.getpid()
        self._closed, self._settled = threading.Event(), threading.Event()
        atexit.register(self._close_at_exit)
        threading.Thread(target=self._watch, name="shoal-process-group", daemon=True).start()

    def connect(self) -> None:
        """Make the backend. Meanwhile another thread must pass on the store's news."""
        with self._in_use:
            self._check()
            self._backend = _BACKENDS[self._name](self.store, self._group)
            self._check()  # if it was closed meanwhile, the watcher had no backend to abort
            self._backend.eager_connect_single_device(self._device)

    def all_to_all(
        self, received: torch.Tensor, sent: torch.Tensor, takes: list[int], gives: list[int]
    ) -> None:
        self._run("alltoall_base", received, sent, takes, gives)

    def all_gather(self, received: torch.Tensor, sent: torch.Tensor) -> None:
        self._run("_allgather_base", received, sent)

    def close(self) -> None:
        self._closed.set()

    def _run(self, operation: str, *arguments: Any) -> None:
        with self._in_use:
            self._check()
            try:
                work = getattr(self._backend, operation)(*arguments)
                self._pending, started = (work, arguments), time.monotonic()
                while not work.is_completed():
                    pause = (time.monotonic() - started) / 16
                    time.sleep(min(max(pause, _SHORTEST_POLL_SECONDS), _LONGEST_POLL_SECONDS))
                    self._check()
                work.wait()  # raises its error, if it had one
                self._pending = ()
            except PeerLost:
                raise
            except RuntimeError as error:
                cause = str(error).partition("\n")[0]
                if not self._closed.wait(_BLAME_SECONDS):
                    self.faults[self._name] = cause
                self.close()
                raise PeerLost(f"a transfer over {self._name} failed: {cause}") from None
            self._check()  # an abort completes a transfer too, with an undefined result

    def _check(self) -> None:
        self._group.check()
        if self._closed.is_set():
            raise PeerLost(f"a worker has left generation {self._group.generation}")

    def _watch(self) -> None:
        while not (self._closed.wait(_WATCH_SECONDS) or self._has_lost_a_peer()):
            pass
        self.close()  # before the abort, so that nobody takes its result for good
        self.store.close()
        if self._backend is not None:
            with suppress(RuntimeError, AttributeError):  # the Gloo of torch 2.6 has no `abort`
                self._backend.abort()
        with self._in_use:
            # Gloo's destructor waits for a frozen peer, so only this thread may run it.
            backend, pending, self._backend, self._pending = self._backend, self._pending, None, ()
        with suppress(RuntimeError):
            while pending and not pending[0].is_completed():
                self._settled.set()
                time.sleep(1)
        del backend, pending
        self._settled.set()
        atexit.unregister(self._close_at_exit)

    def _has_lost_a_peer(self) -> bool:
        descriptors = [sock.fileno() for sock in self._group.mesh.sockets.values()]
        if self._group.interrupt.is_set() or -1 in descriptors:
            return True
        poller = select.poll()
        for descriptor in descriptors:
            poller.register(descriptor, select.POLLRDHUP)
        return bool(poller.poll(0))

    def _close_at_exit(self) -> None:
        """Wait for the abort: a thread that returns from torch while Python exits crashes it."""
        self.close()
        if os.getpid() == self._owner:
            self._settled.wait(_EXIT_SECONDS)


def _nccl(store: MeshStore, group: WorkerGroup) -> Any:
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.blocking = 0  # or a call that waits for a peer could not be aborted
    options._timeout = _NEVER
    os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", "120")
    with _environment(_NCCL_SETTINGS):  # which the constructor reads
        return dist.ProcessGroupNCCL(store, group.mesh.rank, group.mesh.size, options)


def _gloo(store: MeshStore, group: WorkerGroup) -> Any:
    addresses = (sock.getsockname()[0] for sock in group.mesh.sockets.values())
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=next(addresses, "127.0.0.1"))]
    options._timeout, options._threads = _NEVER, 1
    return gloo(store, group.mesh.rank, group.mesh.size, options)


_BACKENDS: dict[str, Callable[[MeshStore, WorkerGroup], Any]] = {"nccl": _nccl, "gloo": _gloo}


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
