"""The lifecycle of a `torch.distributed` process group: its names, threads and shutdown."""

import atexit
import os
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from shoal.torch.backend import torch_2_6
from shoal.torch.backend.collectives import Collectives
from shoal.torch.backend.errors import InvalidArgument
from shoal.torch.backend.point_to_point import PointToPoint
from shoal.torch.backend.rendezvous import GroupConnections
from shoal.torch.backend.tensors import Staging
from shoal.torch.backend.work import SerialExecutor, Work


class ProcessGroupBase(dist.ProcessGroup):
    """The part of the process group that queues operations and shuts them down.

    Methods in camel case are those that torch's C++ looks up. torch registers no backend for a
    group that is written in Python, so the group also answers as its own backend, on every device.
    """

    supports_splitting = supports_coalescing = supports_time_estimate = False

    def __init__(self, store: Store, connections: GroupConnections, timeout: float) -> None:
        mesh = connections.collectives
        super().__init__(mesh.rank, mesh.size)  # type: ignore[call-arg]
        self._store: Store | None = store
        self._connections = connections
        self._timeout = timeout
        self._collectives = Collectives(connections)
        self._point_to_point = PointToPoint(connections)
        self._executor = SerialExecutor("shoal-collectives")
        self._batch: list[Work] | None = None
        # `Join` counts the ranks with an allreduce of one element, and leaves its `Work` with DDP's
        # C++ until the backward pass. C++ does not keep the Python object alive, so this does.
        self._recent_counts: deque[Work] = deque(maxlen=256)
        self._name = self._description = ""
        self._owner = os.getpid()
        atexit.register(self._at_exit)

    def getBackendName(self) -> str:
        return "shoal"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Store:
        if self._store is None:
            raise InvalidArgument("this process group was destroyed, and has no store")
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(kind) for kind in dist.Backend.backend_capability["shoal"]]

    def _get_backend(self, device: torch.device) -> Self:  # type: ignore[override]
        return self

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()

    _set_default_timeout = set_timeout

    def shutdown(self) -> None:
        """Finish the collectives that were started, and close the connections."""
        try:
            self._executor.close()
        finally:
            self._close("this process group was destroyed")

    def abort(self) -> None:
        self._close("this process group was aborted")

    def split_group(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidArgument("the shoal backend cannot split or merge groups. Use new_group.")

    merge_remote_group = split_group

    def _start_coalescing(self, device: Any) -> None:
        self._batch = []

    def _end_coalescing(self, device: Any) -> Work:
        batch, self._batch = self._batch or [], None
        return self._start(Staging(), None, [work.result for work in batch])

    def _start(self, staging: Staging, opts: Any, steps: Sequence[Callable[[], object]]) -> Work:
        """Queue `steps` to run after every earlier collective, and return their `Work`."""
        timeout = getattr(opts, "timeout", timedelta()).total_seconds()
        timeout = timeout if timeout > 0 else self._timeout

        def operation() -> None:
            for step in steps:
                self._collectives.run(step, timeout)
            staging.write_back()

        work = Work(staging.outputs)
        self._executor.submit(
            lambda: work.run(operation), is_awaited=not getattr(opts, "asyncOp", True)
        )
        return self._hand_out(work)

    def _hand_out(self, work: Work) -> Work:
        """Return `work` for the caller, after adding it to the open batch, if there is one."""
        if torch_2_6.IS_RUNNING:
            torch_2_6.keep_for_cpp(work)
        if self._batch is not None:
            self._batch.append(work)
        return work

    def _close(self, reason: str) -> None:
        self._stop_threads(reason)
        self._collectives.world.close()
        self._connections.messages.close()
        self._store = None
        atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        # A thread that is inside torch while the interpreter ends aborts the process. The sockets
        # stay open to the last, or the peers could fail first and be blamed.
        self._stop_threads("this process is exiting")

    def _stop_threads(self, reason: str) -> None:
        if os.getpid() == self._owner:  # a forked child has no threads, and shares the interrupt
            self._connections.interrupt.set(reason)
            self._executor.close()
            self._point_to_point.close()


if torch_2_6.IS_RUNNING:
    torch_2_6.shut_down_when_destroyed(ProcessGroupBase)
