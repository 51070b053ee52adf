"""A gRPC server for unary calls that runs on one thread, and can answer a call at any later time.

`grpc.server` and `grpc.aio.server` pass each call between threads several times, which doubles the
cost of a small one. This module drives their common layer, `cygrpc`, as `grpc._server` does. It is
the only module that uses that layer, which is not part of grpcio's public interface.
"""

import importlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import grpc

from shoal.errors import Unavailable
from shoal.federated.party_requests import Fault

log = logging.getLogger("shoal.federated")
_core: Any = importlib.import_module("grpc._cython.cygrpc")  # it has no type stubs
# What is first used on the loop's thread, where its absence would leave callers with no answer.
_NEEDED = attrgetter(
    "auth_context",
    "Call.peer",
    "Call.start_server_batch",
    "CompletionQueue.poll",
    "CompletionType.queue_timeout",
    "ReceiveCloseOnServerOperation",
    "ReceiveMessageOperation.message",
    "SendInitialMetadataOperation",
    "SendMessageOperation",
    "SendStatusFromServerOperation",
    "Server.cancel_all_calls",
    "Server.destroy",
    "Server.shutdown",
)
_NEWEST_TESTED = "1.86"

_LONGEST_POLL = 0.1  # how soon the thread sees that it should stop
_NO_FLAGS = 0
_UNKNOWN_METHOD = Fault(grpc.StatusCode.UNIMPLEMENTED, "the server has no such method.")
_CROWDED = Fault(grpc.StatusCode.RESOURCE_EXHAUSTED, "the server has too many calls open.")
_BROKEN = Fault(grpc.StatusCode.INTERNAL, "the server failed to handle the call; see its log.")


class Call:
    """One call to the server, for use on the loop's thread.

    `on_cancel` is called if the caller cancels, or its connection ends, before the answer.
    """

    def __init__(self, loop: "CallLoop", event: Any) -> None:
        self.headers: Sequence[tuple[str, str | bytes]] = event.invocation_metadata
        self.on_cancel: Callable[[], None] | None = None
        self._loop = loop
        self._call = event.call
        self._is_open = True
        loop._open_calls += 1
        self._start([_core.ReceiveCloseOnServerOperation(_NO_FLAGS)], self._ended)

    def peer(self) -> str:
        return str(self._call.peer().decode())

    def auth_context(self) -> dict[str, list[bytes]]:
        """Return what gRPC read from the certificate that it verified."""
        return {key.decode(): value for key, value in _core.auth_context(self._call).items()}

    def receive(self, then: Callable[[bytes | None], None]) -> None:
        """Pass the request to `then` once it is in, or None if it broke off or gRPC refused it."""
        self._start(
            [_core.ReceiveMessageOperation(_NO_FLAGS)],
            lambda event: then(event.batch_operations[0].message() if self._is_open else None),
        )

    def answer(self, outcome: bytes | Fault) -> None:
        """Send the reply or the failure, unless the call has ended."""
        if not self._is_open:
            return
        operations = [_core.SendInitialMetadataOperation(None, _NO_FLAGS)]
        if isinstance(outcome, Fault):
            code, text = outcome
        else:
            code, text = grpc.StatusCode.OK, ""
            operations.append(_core.SendMessageOperation(outcome, _NO_FLAGS))
        status = _core.SendStatusFromServerOperation(None, code.value[0], text.encode(), _NO_FLAGS)
        self._start([*operations, status], None)
        self._close()

    def _start(self, operations: list[Any], then: Callable[[Any], None] | None) -> None:
        self._call.start_server_batch(operations, (self, then))
        self._loop._awaited += 1

    def _ended(self, _: Any) -> None:
        if self._is_open:
            on_cancel = self.on_cancel
            self._close()
            if on_cancel:
                on_cancel()

    def _close(self) -> None:
        self._is_open, self.on_cancel = False, None
        self._loop._open_calls -= 1


class CallLoop:
    """The server and its thread, on which all of these functions run.

    `handlers` has a function for each method's path. `on_tick` runs between events, and returns the
    seconds until it must run again. `on_stop` should answer the calls that are still open.
    """

    def __init__(
        self,
        handlers: Mapping[str, Callable[[Call], None]],
        on_tick: Callable[[], float],
        on_stop: Callable[[], None],
        options: Sequence[tuple[str, int]],
        max_calls: int,
    ) -> None:
        self._handlers = {path.encode(): handler for path, handler in handlers.items()}
        self._on_tick, self._on_stop = on_tick, on_stop
        self._max_calls = max_calls
        self._open_calls = 0
        self._awaited = 0  # the events that gRPC has yet to deliver
        self._cancel_at = math.inf
        self._is_accepting = True
        with _blaming_grpcio():
            _NEEDED(_core)
            self._queue = _core.CompletionQueue()
            self._server = _core.Server(tuple(options), False)
            self._server.register_completion_queue(self._queue)
        self._thread = threading.Thread(target=self._run, name="shoal-federated", daemon=True)

    def start(self, address: str, tls: grpc.ServerCredentials | None) -> int:
        """Serve at `address` and return the port, or raise `OSError`."""
        with _blaming_grpcio():
            credentials = None if tls is None else attrgetter("_credentials")(tls)
            port: int = self._server.add_http2_port(address.encode(), credentials)
            if not port:
                raise OSError("gRPC could not bind it")
            self._server.start()
            self._await_call()
        self._thread.start()
        return port

    def stop(self, grace: float) -> None:
        """Accept no more calls, cancel what is left after `grace` seconds, and wait for the end."""
        self._cancel_at = min(self._cancel_at, time.monotonic() + grace)
        self._thread.join()

    def _run(self) -> None:
        while self._awaited:
            if self._cancel_at < math.inf:
                self._wind_down()
            self._handle_event(min(self._tick(), _LONGEST_POLL))
        self._server.destroy()

    def _tick(self) -> float:
        """Run `on_tick`. If it fails the server stops, since no timeout would end a call."""
        try:
            return self._on_tick() if self._is_accepting else math.inf
        except Exception as error:
            log.error("the server stops after an error: %s", repr(error))
            self._cancel_at = time.monotonic()
            return 0

    def _wind_down(self) -> None:
        if self._is_accepting:
            self._is_accepting = False
            _guarded(None, self._on_stop)
            self._server.shutdown(self._queue, (None, None))
            self._awaited += 1
        if time.monotonic() >= self._cancel_at:
            self._server.cancel_all_calls()

    def _handle_event(self, timeout: float) -> None:
        # A function of its own, as the server cannot shut down while an event refers to a call.
        event = self._queue.poll(time.time() + timeout)
        if event.completion_type == _core.CompletionType.queue_timeout:
            return
        self._awaited -= 1
        call, then = event.tag
        if then is not None:
            _guarded(call, partial(then, event))

    def _await_call(self) -> None:
        self._server.request_call(self._queue, self._queue, (None, self._accept))
        self._awaited += 1

    def _accept(self, event: Any) -> None:
        if self._is_accepting:
            self._await_call()
        if not event.success:
            return
        call, handler = Call(self, event), self._handlers.get(event.call_details.method)
        if handler is None:
            call.answer(_UNKNOWN_METHOD)
        elif self._open_calls > self._max_calls:
            call.answer(_CROWDED)
        else:
            _guarded(call, partial(handler, call))


@contextmanager
def _blaming_grpcio() -> Iterator[None]:
    """Explain the errors that a change in grpcio's private layer causes."""
    try:
        yield
    except (AttributeError, TypeError) as error:
        raise Unavailable(
            f"the federated server cannot work with grpcio {grpc.__version__}: {error}. "
            f"Run: pip install 'grpcio=={_NEWEST_TESTED}.*'"
        ) from None


def _guarded(call: Call | None, function: Callable[[], None]) -> None:
    """Run `function`. An error in it fails only `call`, and the server goes on."""
    try:
        function()
    except Exception as error:
        # The text only: a log record that kept the traceback would keep the call alive.
        log.error("failed to handle a call: %s", repr(error))
        if call is not None:
            call.answer(_BROKEN)
