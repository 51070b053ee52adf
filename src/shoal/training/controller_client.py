"""A worker's connection to the controller, which reconnects when the controller restarts."""

import math
import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

from msgspec.structs import replace

from shoal.backoff import ExponentialBackoff
from shoal.protocol import messages
from shoal.protocol.blocking import Channel
from shoal.protocol.handshake import Contact, Rejected, unless_refused
from shoal.records.jobs import Progress
from shoal.records.membership import Presence, View
from shoal.training.activity import is_waiting_for_peers
from shoal.training.worker_environment import WorkerEnvironment
from shoal.util.notices import warn

T = TypeVar("T")

_PROGRESS_INTERVAL_MS = 200
_HEARTBEAT_EVERY = messages.HEARTBEAT_INTERVAL / 3
# Long enough for a controller to restart without causing a warning.
_SILENT_SECONDS = 10.0


class ControllerClient:
    """A worker's client for the controller.

    A background thread keeps `view`, the job's membership, up to date. It also reports this
    worker's progress and its presence: which call it is in, and whether it is ready. From the first
    training call on, it sends heartbeats.
    """

    def __init__(self, env: WorkerEnvironment) -> None:
        self.env = env
        self.view = View()
        self.progress: Callable[[], Progress | None] = lambda: None
        self._presence = Presence()
        self._training_thread = threading.get_ident()
        self._waiting_threads: set[int] = set()  # those that wait for a view
        self._serial = 1
        self._acknowledged = 0
        self._rejection: Rejected | None = None
        self._warn_at = time.monotonic() + _SILENT_SECONDS
        self._unanswered = 0  # polls in a row at which the latest presence had no answer
        self._channel: Channel | None = None
        self._observers: list[Callable[[View | None], None]] = []
        self._changed = threading.Condition()
        threading.Thread(
            target=self._keep_connected, name="shoal-controller-client", daemon=True
        ).start()

    def report_presence(self, **changes: Any) -> None:
        """Change fields of this worker's `Presence`, and send it to the controller."""
        with self._changed:
            if "call" in changes:
                self._training_thread = threading.get_ident()
            presence = replace(self._presence, **changes)
            if presence != self._presence:
                self._presence = presence
                self._serial += 1
                self._send(messages.PresenceReport(self._serial, presence))

    def wait(self, until: Callable[[View], object], timeout: float | None = None) -> View:
        """Wait for a view that satisfies `until` and reflects this worker's latest presence.

        After `timeout` seconds, return the latest view whatever it says.
        """

        def is_over() -> object:
            return self._rejection or (self._acknowledged == self._serial and until(self.view))

        with self._changed:
            self._waiting_threads.add(thread := threading.get_ident())
            try:
                self._changed.wait_for(is_over, timeout)
            finally:
                self._waiting_threads.remove(thread)
            if self._rejection is not None:
                raise self._rejection
            return self.view

    @contextmanager
    def observing(self, observer: Callable[[View | None], None]) -> Iterator[None]:
        """Call `observer` with the current view and each new one, for as long as the block runs.

        It is called with None if the controller rejects this worker.
        """
        with self._changed:
            self._observers.append(observer)
            observer(None if self._rejection else self.view)
        try:
            yield
        finally:
            with self._changed:
                self._observers.remove(observer)

    def request(self, exchange: Callable[[Channel], T]) -> T:
        """Run `exchange` on a new connection, retrying while the controller is unreachable."""
        backoff = ExponentialBackoff(initial=0.02, maximum=0.5)
        while True:
            try:
                with closing(self._dial()) as channel:
                    return exchange(channel)
            except (ConnectionError, TimeoutError):
                backoff.sleep()

    def report_progress(self) -> None:
        if (progress := self.progress()) is not None:
            self.try_send(messages.ProgressReport(progress))

    def try_send(self, message: messages.Message) -> None:
        """Send a message, or drop it if the controller is unreachable."""
        with self._changed:
            self._send(message)

    def _dial(self) -> Channel:
        env = self.env
        where = f"the address in {env.contact_file}"
        try:
            contact = Contact.read(env.contact_file)
            where = f"{contact.host}:{contact.port}"
            return Channel.dial(contact, env.secret, env.node, env.worker)
        except (OSError, ValueError) as error:
            if self._channel is None and time.monotonic() >= self._warn_at:
                self._warn_at = math.inf
                warn(
                    f"cannot reach the controller at {where}: {error}. Training goes on, but a "
                    "start, a recovery or an ending waits for it. If it is running, give it a "
                    "host address that this node reaches."
                )
            raise ConnectionError(str(error)) from error

    def _send(self, message: messages.Message) -> None:
        if self._channel is not None:
            with suppress(OSError):  # the thread reconnects, and resends the presence
                self._channel.send(message)

    def _keep_connected(self) -> None:
        try:
            self.request(self._subscribe)
        except Rejected as rejection:
            with self._changed:
                self._rejection = rejection
                self._notify(None)

    def _subscribe(self, channel: Channel) -> None:
        with self._changed:
            self._channel = channel
            self._send(messages.Subscribe())
            self._send(messages.PresenceReport(self._serial, self._presence))
        poll = select.poll()
        poll.register(channel.socket, select.POLLIN)
        reported, next_heartbeat = None, 0.0
        try:
            while True:
                if poll.poll(_PROGRESS_INTERVAL_MS):
                    self._on_message(unless_refused(channel.receive()[0]))
                else:
                    self._warn_if_unanswered()
                if (progress := self.progress()) != reported:
                    reported = progress
                    self.report_progress()
                if self._presence.call >= 0 and time.monotonic() >= next_heartbeat:
                    next_heartbeat = time.monotonic() + _HEARTBEAT_EVERY
                    self._send_heartbeat()
        except OSError as error:
            raise ConnectionError(str(error)) from error
        finally:
            with self._changed:
                self._warn_at = time.monotonic() + _SILENT_SECONDS
                self._channel = None

    def _warn_if_unanswered(self) -> None:
        """Warn, once for each silence, if a connected controller does not answer this worker."""
        self._unanswered += self._acknowledged != self._serial
        if self._unanswered == _SILENT_SECONDS * 1000 // _PROGRESS_INTERVAL_MS:
            warn(
                "the controller does not answer: it is frozen, or cannot write its database. "
                "Training goes on, but a start, a recovery or an ending waits for it."
            )

    def _send_heartbeat(self) -> None:
        thread = self._training_thread
        is_waiting = thread in self._waiting_threads or is_waiting_for_peers(thread)
        self.try_send(messages.WorkerHeartbeat(is_waiting))

    def _on_message(self, message: messages.Message) -> None:
        if isinstance(message, messages.ViewUpdate):
            with self._changed:
                self.view, self._acknowledged = message.view, message.heard
                self._unanswered = 0
                self._notify(self.view)

    def _notify(self, view: View | None) -> None:
        for observer in self._observers:
            observer(view)
        self._changed.notify_all()


@cache
def controller_client_for(env: WorkerEnvironment) -> ControllerClient:
    return ControllerClient(env)
