"""Handles for asynchronous operations, and the threads that run them."""

import math
import queue
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future

from shoal.torch.backend.errors import PeerTimeout, for_torch

_kept: dict["Work", int] = {}  # how many more waits each may get


class Work(dist.Work):
    """The handle of an asynchronous operation. Its result is `outputs`, written in place.

    With a `limit`, a wait that is given no timeout calls `give_up` after that many seconds.
    """

    def __init__(
        self,
        outputs: list[torch.Tensor],
        limit: float = math.inf,
        give_up: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__()
        self.source = -1
        self._outputs = outputs
        self._limit = limit
        self._give_up = give_up
        self._error: Exception | None = None
        self._done = threading.Event()
        self._lock = threading.Lock()
        self._futures: list[Future[Any]] = []

    def run(self, operation: Callable[[], object]) -> None:
        try:
            operation()
        except Exception as error:
            self.finish(error)
        else:
            self.finish()

    def finish(self, error: Exception | None = None) -> None:
        with self._lock:
            self._error = error and for_torch(error)
            self._done.set()
        while self._futures:
            self._settle(self._futures.pop(0))

    def keep_until_awaited(self) -> None:
        """Keep this object alive until `wait` or `get_future` is called.

        torch's C++, which always passes a timeout, waits once for each output of a coalesced call.
        """
        _kept[self] = len(self._outputs)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if (waits := _kept.pop(self, 0)) > 1 and timeout is not None:
            _kept[self] = waits - 1
        if timeout:  # torch passes zero for no timeout
            if not self._ends_within(seconds := timeout.total_seconds()):
                raise PeerTimeout(f"the operation is still waiting for a rank after {seconds:g} s")
        elif not self._ends_within(self._limit):
            self._give_up()
            self._done.wait()
        if self._error:
            raise self._error
        return True

    def get_future(self) -> Future[Any]:
        _kept.pop(self, None)
        future: Future[Any] = Future()
        # `set_exception` only stores the error as a value, which DDP would read as tensors and
        # crash. A future whose callback raised has failed in a way that C++ can see.
        derived = future.then(lambda settled: settled.value())
        with self._lock:
            if not self._done.is_set():
                self._futures.append(future)
                return derived
        self._settle(future)
        return derived

    def is_completed(self) -> bool:
        return self._done.is_set()

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        return self.source

    def _source_rank(self) -> int:
        return self.source

    def _ends_within(self, seconds: float) -> bool:
        return self._done.wait(seconds if seconds < threading.TIMEOUT_MAX else None)

    def _settle(self, future: Future[Any]) -> None:
        if self._error:
            # A copy: the traceback of one that was raised would tie it to the future for ever.
            future.set_exception(RuntimeError(f"{type(self._error).__name__}: {self._error}"))
        else:
            future.set_result(self._outputs)


class SerialExecutor:
    """An executor that runs tasks one at a time, in order, on a thread that starts lazily."""

    def __init__(self, name: str) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._lock = threading.Lock()
        self._turn = threading.Lock()
        self._waiting = 0
        self._is_closed = False

    def submit(self, task: Callable[[], None], *, is_awaited: bool = False) -> None:
        """Queue a task. With `is_awaited`, run it on the caller's thread if nothing is ahead.

        That saves waking two threads.
        """
        # A future's callback runs on the executor's thread. It may start an operation and wait for
        # it, as PowerSGD does. Going ahead of the queue gives the order of a rank whose future
        # was already done when the callback was added.
        if threading.current_thread() is self._thread:
            task()
            return
        with self._lock:
            is_free = is_awaited and not self._waiting and self._turn.acquire(False)
            if not is_free and not self._is_closed:
                if self._thread.ident is None:
                    self._thread.start()
                self._waiting += 1
                self._tasks.put(task)
                return
        if not is_free:
            self._turn.acquire()
        try:
            task()
        finally:
            self._turn.release()

    def close(self) -> None:
        """Wait for the tasks given so far. Later ones run on their caller's thread."""
        with self._lock:
            self._is_closed = True
            self._tasks.put(None)
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        while task := self._tasks.get():
            with self._turn:
                task()
            del task  # it holds tensors
            with self._lock:
                self._waiting -= 1
