"""The client's end of a step: tasks that run inside a job, with their streams and their exits."""

import logging
import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import NamedTuple

from shoal.backoff import ExponentialBackoff
from shoal.client.connection import ApiConnection
from shoal.client.remote import api_path
from shoal.errors import InvalidArgument, ShoalError, Unavailable
from shoal.protocol import environment, messages
from shoal.protocol.api import STATUS_CODES, JobStatus
from shoal.protocol.execs import CHUNK_BYTES, HEARTBEAT_INTERVAL, SILENCE_TIMEOUT, WINDOW, Link
from shoal.protocol.messages import ExecRequest, Message, TerminalSize
from shoal.protocol.tasks import RECEIPT_INTERVAL, Delivery
from shoal.records.jobs import Exit, JobSpec
from shoal.records.steps import Step, StepQuery, StepSpec, worst

logger = logging.getLogger(__name__)

_ERRORS = {status: kind for kind, status in STATUS_CODES.items()}
# A job goes on without its controller, so its steps wait this long for the controller to return.
_RECONNECT_TIMEOUT = 24 * 3600.0
_CANCEL_TIMEOUT = 3.0


class Output(NamedTuple):
    """A chunk of a task's output."""

    task: int
    data: bytes
    is_stderr: bool


class TaskEnded(NamedTuple):
    """The end of a task, which comes after all of its output."""

    task: int
    exit: Exit


@dataclass
class _Task:
    """The client's state of one task."""

    delivery: Delivery
    is_connected: bool = False
    credit: int = WINDOW  # the bytes of input that it has room for
    used: int = 0  # the number of its messages that the caller has had
    unreported: int = 0  # the bytes in those that no receipt has covered


def list_steps(connection: ApiConnection, jobs: Collection[str]) -> list[Step]:
    """Return the steps of these jobs, and of these arrays' elements, in order within each job."""
    return list(connection.call("POST", "/steps/search", list[Step], body=StepQuery(list(jobs))))


def signal_step(connection: ApiConnection, job: str, step: int, number: int | None) -> None:
    """Send a signal to a running step's tasks. None cancels the step, with SIGKILL."""
    path = f"{api_path(job)}/steps/{step}/signal"
    connection.call("POST", path, None, query={"number": number})


class RunningStep:
    """A step in a job. Call `start`, then `launch`, read `events` to its end, and then `close`.

    Threads of its own serve the connection, and make it again while the controller restarts.
    Tasks are numbered from 0 through the step's placements, in order.
    """

    def __init__(self, connection: ApiConnection, job: str, spec: StepSpec) -> None:
        self.exits: dict[int, Exit] = {}  # of the tasks whose end `events` has yielded
        self.ended = threading.Event()  # the step is over, or out of reach for good
        self.reason = ""  # why its job ended it, if it did
        self.stop_reason = ""  # why its job is being stopped, once it is
        self._connection, self._path = connection, api_path(job)
        self._key, self._spec = secrets.token_hex(16), spec
        self._tasks: list[_Task] = []
        self._step: Step | None = None
        self._last: messages.EndStep | None = None
        self._is_closed = False
        self._changed = threading.Condition()  # guards the tasks and the link
        self._outgoing = SimpleQueue[tuple[int | None, Message, bytes] | None]()
        self._incoming = SimpleQueue[tuple[Message, bytes]]()
        self._link: Link | None = None
        try:
            link = connection.websocket(f"{self._path}/steps")
        except Unavailable:  # a job's own processes wait for a controller that is restarting
            link = self._reconnect() if environment.JOB_ID in os.environ else self._connect()
        threading.Thread(target=self._receive_all, args=[link], daemon=True).start()
        threading.Thread(target=self._send_all, daemon=True).start()

    def start(
        self, on_wait: Callable[[str], None] = lambda _: None, timeout: float | None = None
    ) -> Step:
        """Wait until the step has its share. `on_wait` is told each new reason for the wait.

        Raises TimeoutError if it has had to wait and `timeout` seconds have passed.
        """
        deadline, left = time.monotonic() + (timeout or 0), None
        while isinstance(message := self._next(left)[0], messages.ExecWaiting):
            on_wait(message.message)
            left = None if timeout is None else max(deadline - time.monotonic(), 0)
        if not isinstance(message, messages.StepStarted):
            raise InvalidArgument(f"the step's job has ended: {self.reason}")
        return message.step

    def launch(self, tasks: Sequence[ExecRequest]) -> None:
        """Start the command of each task. The step's placements decide on which worker."""
        if len(tasks) != len(self._tasks):
            raise InvalidArgument(f"the step has {len(self._tasks)} tasks, not {len(tasks)}.")
        for request in tasks:  # a command and its variables have the same limits as a job's
            JobSpec(command=request.command, environment=request.environment)
        for index, request in enumerate(tasks):
            self._outgoing.put((index, request, b""))

    def events(self) -> Iterator[Output | TaskEnded]:
        """Yield the tasks' output and their ends, until all have ended."""
        while len(self.exits) < len(self._tasks):
            match self._next():
                case messages.TaskMessage(index, serial, message), payload:
                    if isinstance(message, messages.ExecOutput):
                        yield Output(index, payload, message.is_stderr)
                    self._mark_used(index, serial, len(payload), message)
                    if isinstance(message, messages.ExecEnded):
                        yield from self._end_tasks([index], message.exit)
                case messages.TaskLost(index, ending), _:
                    yield from self._end_tasks([index], ending)
                case messages.StepEnded(reason), _:
                    ending = Exit(signal=9, signalled=True, reason=f"was ended: {reason}")
                    yield from self._end_tasks(range(len(self._tasks)), ending)

    def feed(self, read: Callable[[], bytes], tasks: Collection[int] | None = None) -> None:
        """Start a thread that sends what `read` returns to these tasks' stdin, until b"".

        It reads no faster than the slowest of them does. The other tasks get an empty stdin.
        """
        chosen = set(range(len(self._tasks)) if tasks is None else tasks)
        for index in set(range(len(self._tasks))) - chosen:
            self._outgoing.put((index, messages.ExecInput(), b""))

        def have_room() -> bool:
            return all(self._tasks[index].credit > 0 for index in chosen - self.exits.keys())

        def feed() -> None:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._is_closed or have_room())
                    if self._is_closed or not chosen - self.exits.keys():
                        return
                data = read()
                with self._changed:
                    for index in chosen - self.exits.keys():
                        self._tasks[index].credit -= len(data)
                        self._outgoing.put((index, messages.ExecInput(), data))
                if not data:
                    return

        threading.Thread(target=feed, daemon=True).start()

    def send_signal(self, number: int) -> None:
        """Send a signal to every task that runs. A signal handler or any thread may call this."""
        for index in range(len(self._tasks)):
            self._outgoing.put((index, messages.ExecSignal(number), b""))

    def resize(self, task: int, size: TerminalSize) -> None:
        """Change the size of a task's terminal. A signal handler may call this."""
        self._outgoing.put((task, messages.ExecResize(size), b""))

    def close(self, ending: Exit | None = None, *, is_cancelled: bool = False) -> None:
        """End the step and what is left of its tasks, and wait until the end is stored.

        `ending` is recorded for the step, and for a job that it holds: by default the worst task's.
        """
        if self._is_closed:
            return
        is_cut_short = self._step is None or len(self.exits) < len(self._tasks)
        ending = ending or (Exit(signal=9) if is_cut_short else worst(list(self.exits.values())))
        self._last = messages.EndStep(ending, is_cancelled or is_cut_short)
        self._outgoing.put((None, self._last, b""))
        try:
            self.ended.wait(_CANCEL_TIMEOUT if is_cut_short else None)
        finally:
            with self._changed:
                self._is_closed, link = True, self._link
                self._changed.notify_all()
            self._outgoing.put(None)
            if link is not None:
                link.close()

    def _next(self, timeout: float | None = None) -> tuple[Message, bytes]:
        try:
            message, payload = self._incoming.get(timeout=timeout)
        except Empty:
            raise TimeoutError("the step is still waiting") from None
        if isinstance(message, messages.ExecRefused):
            raise _ERRORS.get(message.status, ShoalError)(message.error)
        return message, payload

    def _end_tasks(self, indices: Sequence[int], ending: Exit) -> Iterator[TaskEnded]:
        for index in indices:
            if index not in self.exits:
                with self._changed:
                    self.exits[index] = ending
                    self._changed.notify_all()
                yield TaskEnded(index, ending)

    def _mark_used(self, index: int, serial: int, size: int, message: Message) -> None:
        """Count a message as used. The receipts for that are what lets a task write more."""
        task = self._tasks[index]
        task.used, task.unreported = serial + 1, task.unreported + size
        is_due = task.unreported >= CHUNK_BYTES or task.used % RECEIPT_INTERVAL == 0
        if is_due or isinstance(message, messages.ExecEnded):
            task.unreported = 0
            self._outgoing.put((None, messages.TaskReceipt(index, task.used), b""))

    def _send_all(self) -> None:
        while True:
            try:
                if (item := self._outgoing.get(timeout=HEARTBEAT_INTERVAL)) is None:
                    return
            except Empty:
                item = None, messages.Heartbeat(), b""
            with self._changed:
                link, batch = self._link, self._prepare(*item)
            with suppress(OSError):  # `_receive_all` connects again
                for message, payload in batch:
                    if link is not None:
                        link.send(message, payload)

    def _prepare(
        self, index: int | None, message: Message, payload: bytes
    ) -> Sequence[tuple[Message, bytes]]:
        """Return what to send now for a queued message, which is for task `index` if it has one."""
        if index is None:
            return [(message, payload)]
        task = self._tasks[index]
        if isinstance(message, messages.TaskConnected):
            task.is_connected = True
            return [*task.delivery.unconfirmed, (messages.TaskReceipt(index, task.used), b"")]
        if index in self.exits:
            return []
        wrapped = task.delivery.wrap(message, payload)
        return [(wrapped, payload)] if task.is_connected else []

    def _receive_all(self, link: Link) -> None:
        last: Message
        try:
            while True:
                try:
                    last = self._serve(link)
                    break
                except OSError:
                    if self._last is not None and self._step is None:  # nothing had begun
                        last = messages.StepEnded()
                        break
                    with self._changed:
                        self._link = None
                    link.close()
                    link = self._reconnect()
        except ShoalError as error:
            last = messages.ExecRefused(STATUS_CODES[Unavailable], str(error))
        self.reason = last.reason if isinstance(last, messages.StepEnded) else ""
        self._incoming.put((last, b""))
        self.ended.set()

    def _connect(self) -> Link:
        # This call's errors name a wrong address or token, and it finds a controller that moved.
        self._connection.call("GET", self._path, JobStatus)
        return self._connection.websocket(f"{self._path}/steps")

    def _reconnect(self) -> Link:
        backoff = ExponentialBackoff(initial=0.05, maximum=0.5)
        deadline = time.monotonic() + _RECONNECT_TIMEOUT
        warn_at = time.monotonic() + SILENCE_TIMEOUT
        while not self._is_closed and time.monotonic() < deadline:
            backoff.sleep()
            with suppress(Unavailable):
                return self._connect()
            if time.monotonic() >= warn_at:
                warn_at = math.inf
                logger.warning("the controller is unreachable. The step waits for it.")
        raise Unavailable("the connection to the controller was lost, which ends the step.")

    def _serve(self, link: Link) -> Message:
        """Ask for the step on a new connection, and receive until the step's last message."""
        with self._changed:
            running = [index for index in range(len(self._tasks)) if index not in self.exits]
            link.send(messages.StepRequest(self._key, self._spec, running if self._step else None))
            self._link = link
            for task in self._tasks:
                task.is_connected = False
        if self._last is not None:
            self._outgoing.put((None, self._last, b""))
        while True:
            message, payload = link.receive()
            if isinstance(message, messages.StepEnded | messages.ExecRefused):
                return message
            with self._changed:
                self._handle(message, payload)

    def _handle(self, message: Message, payload: bytes) -> None:
        match message:
            case messages.StepStarted(step) if self._step is None:
                self._step = step
                self._tasks = [_Task(Delivery(index)) for index in range(step.tasks)]
                self._incoming.put((message, b""))
            case messages.TaskConnected(index):
                self._outgoing.put((index, message, b""))
            case messages.TaskReceipt(index, count):
                self._tasks[index].delivery.confirm(count)
            case messages.TaskMessage(index) if self._tasks[index].delivery.accept(message):
                if isinstance(message.message, messages.ExecConsumed):
                    self._tasks[index].credit += message.message.size
                    self._changed.notify_all()
                self._incoming.put((message, payload))
            case messages.StepStopping(reason):
                self.stop_reason = reason
            case messages.TaskLost() | messages.ExecWaiting():
                self._incoming.put((message, payload))
