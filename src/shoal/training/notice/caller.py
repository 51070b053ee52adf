"""One process's part in the agreement on when to stop, which `records/notice.py` describes."""

import os
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from msgspec.structs import replace

from shoal.backoff import ExponentialBackoff
from shoal.protocol import environment, messages
from shoal.protocol.blocking import Channel
from shoal.protocol.framing import expect
from shoal.protocol.handshake import Contact, Rejected, unless_refused
from shoal.records.jobs import WorkerId
from shoal.records.notice import Caller, Notice
from shoal.training.given_up import leaving_if_given_up
from shoal.util.notices import warn

# Neither training nor a save waits longer than this for the controller to take a report in.
_REPORT_TIMEOUT = 2.0
# Long enough for a controller to restart without causing a warning.
_SILENT_SECONDS = 10.0


class CallCounter:
    """The count of a process's calls of `should_stop()`, and its promise. It does no I/O."""

    def __init__(self, report: Caller) -> None:
        self.report = report
        self.notice = Notice()
        self._calls = 0

    @property
    def may_answer(self) -> bool:
        return not self.notice.is_given or self.notice.stop_at_call is not None

    def answer(self) -> bool:
        """Count a call and return its result. Call this only if `may_answer`."""
        self._calls += 1
        stop_at_call = self.notice.stop_at_call
        if stop_at_call is None or self._calls < stop_at_call:
            return False
        self.report = replace(self.report, was_told=True)
        return True

    def hear(self, notice: Notice) -> None:
        self.notice = notice
        if not self.may_answer:
            self.promise()

    def promise(self) -> None:
        self.report = replace(self.report, promised=self._calls)


class NoticeClient:
    """A caller's connection to the controller. A background thread keeps it, and promises."""

    def __init__(self, processes: int, world_size: int) -> None:
        variables = os.environ
        slot, attempt = int(variables[environment.WORKER]), int(variables[environment.RESTARTS])
        self._worker = WorkerId(variables[environment.JOB_ID], slot, attempt)
        self._secret, self._node = variables[environment.SECRET], variables[environment.NODE]
        self._contact_file = Path(variables[environment.CONTACT_FILE])
        report = Caller(pid=os.getpid(), processes=processes, world_size=world_size)
        self._counter = CallCounter(report)
        self._sent: Caller | None = None
        self._heard: Caller | None = None
        self._rejection: Rejected | None = None
        self._channel: Channel | None = None
        self._changed = threading.Condition()
        threading.Thread(target=self._keep_connected, name="shoal-notice", daemon=True).start()
        with self._changed:
            self._changed.wait_for(self._is_heard, _REPORT_TIMEOUT)

    def should_stop(self) -> bool:
        with self._changed:
            counter = self._counter
            if self._rejection or not counter.may_answer:
                self._wait(lambda: counter.may_answer)
            was_told = counter.report.was_told
            must_stop = counter.answer()
            if must_stop and not was_told:
                self._send_report()
                self._changed.wait_for(self._is_heard, _REPORT_TIMEOUT)
            return must_stop

    def requeue(self) -> None:
        """Ask to be queued again, and wait until this process may exit."""
        with self._changed:
            counter = self._counter
            counter.promise()
            counter.report = replace(counter.report, requeues=True)
            self._send_report()
            self._wait(lambda: self._is_heard() and counter.notice.may_leave)

    def finish(self) -> None:
        """Report the final count, so that no other rank stops at a call that this one passed."""
        with self._changed:
            self._counter.promise()
            self._send_report()
            if self._counter.report.was_told and not self._rejection:
                # Otherwise an exit 0 could pass for a success.
                self._wait(lambda: self._heard is not None and self._heard.was_told)

    def disown(self) -> None:
        """Close a forked child's copy of the connection."""
        if self._channel is not None:
            self._channel.close()

    def _is_heard(self) -> bool:
        return self._heard == self._counter.report or self._rejection is not None

    def _wait(self, until: Callable[[], bool]) -> None:
        while not self._changed.wait_for(lambda: self._rejection or until(), _SILENT_SECONDS):
            if self._channel is None:
                warn("cannot reach the controller. A worker that is stopping waits for it.")
                self._changed.wait_for(lambda: self._rejection or until())
        if self._rejection is not None:
            with leaving_if_given_up(self._worker.slot):
                raise self._rejection

    def _send_report(self) -> None:
        if self._channel is not None and self._sent != self._counter.report:
            self._sent = self._counter.report
            with suppress(OSError):  # the thread reconnects, and sends it again
                self._channel.send(messages.CallerReport(self._sent))

    def _keep_connected(self) -> None:
        backoff = ExponentialBackoff(initial=0.02, maximum=0.5)
        while True:
            try:
                contact = Contact.read(self._contact_file)
                with closing(Channel.dial(contact, self._secret, self._node, self._worker)) as link:
                    self._listen(link)
            except Rejected as rejection:
                with self._changed:
                    self._rejection = rejection
                    self._changed.notify_all()
                return
            except (OSError, ValueError):
                backoff.sleep()

    def _listen(self, channel: Channel) -> None:
        with self._changed:
            self._channel, self._sent = channel, None
            self._send_report()
        try:
            while True:
                update = expect(unless_refused(channel.receive()[0]), messages.NoticeUpdate)
                with self._changed:
                    self._heard = update.heard
                    self._counter.hear(update.notice)
                    self._send_report()
                    self._changed.notify_all()
        finally:
            with self._changed:
                self._channel = None
