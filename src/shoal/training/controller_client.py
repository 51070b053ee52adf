"""A worker's line to the controller. It outlasts the controller's restarts."""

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
from shoal.training.worker_environment import WorkerEnvironment
from shoal.util.notices import warn

T = TypeVar("T")

_PROGRESS_INTERVAL_MS = 200
# Long enough for a controller to restart without remark.
_SILENT_SECONDS = 10.0


class ControllerClient:
    """A thread keeps `view` current, and the controller told of this worker's presence."""

    def __init__(self, place: WorkerEnvironment) -> None:
        self.place = place
        self.view = View()
        self.progress: Callable[[], Progress | None] = lambda: None
        self._presence = Presence()
        self._serial = 1
        self._heard = 0
        self._rejection: Rejected | None = None
        self._warn_at = time.monotonic() + _SILENT_SECONDS
        self._channel: Channel | None = None
        self._observers: list[Callable[[View | None], None]] = []
        self._changed = threading.Condition()
        threading.Thread(target=self._keep_connected, name="shoal-link", daemon=True).start()

    def present(self, **changes: Any) -> None:
        with self._changed:
            presence = replace(self._presence, **changes)
            if presence != self._presence:
                self._presence = presence
                self._serial += 1
                self._send(messages.PresenceReport(self._serial, presence))

    def wait(self, until: Callable[[View], object], timeout: float | None = None) -> View:
        """The first view that satisfies `until` and knows all that this worker has presented.

        After `timeout` seconds it is the latest view, whatever that says.
        """
        with self._changed:
            self._changed.wait_for(
                lambda: self._rejection or (self._heard == self._serial and until(self.view)),
                timeout,
            )
            if self._rejection is not None:
                raise self._rejection
            return self.view

    @contextmanager
    def observed(self, observer: Callable[[View | None], None]) -> Iterator[None]:
        """Call `observer` with this view and each new one; with None if the worker is given up."""
        with self._changed:
            self._observers.append(observer)
            observer(None if self._rejection else self.view)
        try:
            yield
        finally:
            with self._changed:
                self._observers.remove(observer)

    def request(self, exchange: Callable[[Channel], T]) -> T:
        """Run `exchange` on a connection of its own, retrying while the controller is away."""
        backoff = ExponentialBackoff(initial=0.02, maximum=0.5)
        while True:
            try:
                with closing(self._dial()) as channel:
                    return exchange(channel)
            except (ConnectionError, TimeoutError):
                backoff.sleep()

    def report_progress(self) -> None:
        if (progress := self.progress()) is not None:
            self.tell(messages.ProgressReport(progress))

    def tell(self, message: messages.Message) -> None:
        """Dropped while the controller is away."""
        with self._changed:
            self._send(message)

    def _dial(self) -> Channel:
        place = self.place
        where = f"the address in {place.contact_file}"
        try:
            contact = Contact.read(place.contact_file)
            where = f"{contact.host}:{contact.port}"
            return Channel.dial(contact, place.secret, place.node, place.worker)
        except (OSError, ValueError) as error:
            if self._channel is None and time.monotonic() >= self._warn_at:
                self._warn_at = math.inf
                warn(
                    f"cannot reach the controller at {where}: {error}. Rounds go on, but a start, "
                    "a recovery or an ending waits for it. If it is running, give it a host "
                    "address that this node reaches."
                )
            raise ConnectionError(str(error)) from error

    def _send(self, message: messages.Message) -> None:
        if self._channel is not None:
            with suppress(OSError):  # the thread reconnects, and says it all again
                self._channel.send(message)

    def _keep_connected(self) -> None:
        try:
            self.request(self._follow)
        except Rejected as rejection:
            with self._changed:
                self._rejection = rejection
                self._notify(None)

    def _follow(self, channel: Channel) -> None:
        with self._changed:
            self._channel = channel
            self._send(messages.Subscribe())
            self._send(messages.PresenceReport(self._serial, self._presence))
        poll = select.poll()
        poll.register(channel.socket, select.POLLIN)
        reported = None
        try:
            while True:
                if poll.poll(_PROGRESS_INTERVAL_MS):
                    self._hear(unless_refused(channel.receive()[0]))
                if (progress := self.progress()) != reported:
                    reported = progress
                    self.report_progress()
        except OSError as error:
            raise ConnectionError(str(error)) from error
        finally:
            with self._changed:
                self._warn_at = time.monotonic() + _SILENT_SECONDS
                self._channel = None

    def _hear(self, message: messages.Message) -> None:
        if isinstance(message, messages.ViewUpdate):
            with self._changed:
                self.view, self._heard = message.view, message.heard
                self._notify(self.view)

    def _notify(self, view: View | None) -> None:
        for observer in self._observers:
            observer(view)
        self._changed.notify_all()


@cache
def controller_client_for(place: WorkerEnvironment) -> ControllerClient:
    return ControllerClient(place)
