"""A process's connection for logged metrics. Only its own thread waits for the controller."""

import os
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from shoal.protocol import environment, messages
from shoal.protocol.blocking import Channel
from shoal.protocol.handshake import Contact, Rejected, unless_refused
from shoal.records.jobs import WorkerId
from shoal.records.metrics import MAX_NAMES
from shoal.training.metrics.pending import Batch, Pending

_REPORT_INTERVAL = 0.5
_RETRY_INTERVAL = 0.25
_FLUSH_TIMEOUT = 5.0


class Sender:
    """Sends what is logged, a report at a time. `warn` takes a kind of problem, and its message."""

    def __init__(self, warn: Callable[[str, str], None]) -> None:
        variables = os.environ
        slot, attempt = int(variables[environment.WORKER]), int(variables[environment.RESTARTS])
        self._worker = WorkerId(variables[environment.JOB_ID], slot, attempt)
        self._secret, self._node = variables[environment.SECRET], variables[environment.NODE]
        self._contact_file = Path(variables[environment.CONTACT_FILE])
        self._process, self._rank, self._warn = secrets.token_hex(8), _rank(), warn
        self._pending = Pending()
        self._is_sending = self._is_flushing = self._has_given_up = False
        self._channel: Channel | None = None
        # Its lock is reentrant, so a signal's handler may log too.
        self._changed = threading.Condition()
        threading.Thread(target=self._send_reports, name="shoal-metrics", daemon=True).start()

    def add(self, values: Mapping[str, float], step: int | None) -> None:
        with self._changed:
            was_empty, now = not self._pending, time.monotonic()
            left_out = [n for n, v in values.items() if not self._pending.add(n, v, step, now)]
            if was_empty:
                self._changed.notify_all()
        if left_out:
            self._warn("names", f"a job may log {MAX_NAMES} names, so {left_out[0]!r} is left out.")

    def flush(self) -> None:
        """Wait a few seconds at most until all is stored. Call this only as the process ends."""
        with self._changed:
            self._is_flushing = True
            self._changed.notify_all()
            if not self._changed.wait_for(self._is_done, _FLUSH_TIMEOUT):
                self._has_given_up = True
                self._warn("flush", "the controller is silent, so the last metrics may be lost.")

    def disconnect(self) -> None:
        """Close the connection, or a forked child's copy of it."""
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()

    def _is_done(self) -> bool:
        return self._has_given_up or not (self._pending or self._is_sending)

    def _send_reports(self) -> None:
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._pending)
                    batch, self._is_sending = self._pending.take(), True
                self._deliver(batch)
                with self._changed:
                    self._is_sending = False
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._is_flushing, _REPORT_INTERVAL)
        except Rejected as rejection:
            self._warn("rejected", f"metrics are no longer sent: {rejection}")
        finally:
            self.disconnect()
            with self._changed:
                self._has_given_up = True
                self._changed.notify_all()

    def _deliver(self, batch: Batch) -> None:
        while True:
            try:
                if self._channel is None:
                    contact = Contact.read(self._contact_file)
                    self._channel = Channel.dial(contact, self._secret, self._node, self._worker)
                logged = batch.logged(time.monotonic())
                self._channel.send(messages.MetricsReport(self._process, self._rank, logged))
                reply = unless_refused(self._channel.receive()[0])
            except (OSError, ValueError):
                self.disconnect()
                time.sleep(_RETRY_INTERVAL)
            else:
                if isinstance(reply, messages.Failed):
                    self._warn("names", reply.reason)
                return


def _rank() -> int:
    """Return the rank that a launcher or `srun` has given this process."""
    for variable in ("RANK", "SLURM_PROCID", "LOCAL_RANK"):
        if (text := os.environ.get(variable, "")).isdecimal() and len(text) < 10:
            return int(text)
    return 0
