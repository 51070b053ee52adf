"""The watch over a running step: it starts the tasks, and finds those and the client gone."""

import math
import time
from collections import Counter

from shoal.controller.api.steps.relay import Relay
from shoal.controller.sessions.node_tracker import NodeTracker
from shoal.lifecycle import Cluster
from shoal.protocol import messages
from shoal.protocol.execs import HEARTBEAT_INTERVAL, RETURN_TIMEOUT
from shoal.records.jobs import Exit, WorkerId

# After a restart, a client on a busy machine may be slow to find the controller again.
_FIRST_RETURN_TIMEOUT = 60.0
# How often the start of a task is ordered before it counts as lost, if it has never connected,
# and if it has. The orders come one heartbeat apart.
_FIRST_ORDERS, _LATER_ORDERS = 30, 5
_VANISHED = Exit(signal=9, reason="was lost: the process that served it on its node is gone")


class Watch:
    """The checks on one running step. Call `check` at each change, and every second."""

    def __init__(self, relay: Relay, key: str, cluster: Cluster, nodes: NodeTracker) -> None:
        self._relay, self._key, self._cluster, self._nodes = relay, key, cluster, nodes
        self._job = cluster.jobs.get(relay.step.job)
        self._workers = [placement.worker for placement in relay.step.placements]
        self._gone_at: dict[WorkerId, float] = {}
        self._orders = Counter[int]()  # since each task was last connected
        self._order_at: dict[int, float] = {}  # when each task's next order is due
        self._client_due = time.monotonic() + _FIRST_RETURN_TIMEOUT
        self._told: object = None  # the client that knows that the job is stopping
        self.stop_reason = ""  # why the step's workers are being stopped, once they are

    def client_left(self) -> None:
        self._client_due = time.monotonic() + RETURN_TIMEOUT

    def check(self) -> str | None:
        """Do what is due. Returns why the step is over, if it is over without its client's word."""
        relay, now = self._relay, time.monotonic()
        self._check_workers(now)
        for task in sorted(relay.running):
            gone_at = self._gone_at.get(relay.placements[task].worker, math.inf)
            # Its last messages may be on their way, but a lost node closes no connection.
            if now >= gone_at + (HEARTBEAT_INTERVAL if task in relay.nodes else 0):
                relay.lose(task, Exit(signal=9, signalled=True, reason=self._ended_with_worker()))
        if len(self._gone_at) == len(self._workers) and not relay.running:
            return self._cause()
        if relay.client is not None:
            self._start_tasks(now)
        elif self.stop_reason:
            relay.discard_output()  # the stop that ended the client leaves the tasks their grace
        elif now >= self._client_due:
            return "its client went away"
        return None

    def _check_workers(self, now: float) -> None:
        for worker in self._workers:
            if (found := self._cluster.find(worker)) is None:
                self._gone_at.setdefault(worker, now)
            elif found[1].stopping is not None:
                self.stop_reason = self.stop_reason or found[1].stopping.reason
        if self.stop_reason and self._told is not self._relay.client:
            self._told = self._relay.client
            self._relay.tell_client(messages.StepStopping(self.stop_reason))

    def _start_tasks(self, now: float) -> None:
        """Order the start of each task that is not connected. A node ignores a repeat."""
        relay, size = self._relay, (len(self._relay.placements), len(self._workers))
        for task in sorted(relay.running):
            placement = relay.placements[task]
            node = self._nodes.nodes.get(placement.node)
            most = _LATER_ORDERS if task in relay.ever_connected else _FIRST_ORDERS
            if task in relay.nodes:
                self._orders[task] = 0
            elif node is None or node.agent is None or now < self._order_at.get(task, now):
                continue
            elif self._orders[task] >= most:
                relay.lose(task, _VANISHED)
            else:
                self._orders[task] += 1
                self._order_at[task] = now + HEARTBEAT_INTERVAL
                node.agent.send(messages.StartExec(placement.worker, self._key, task, *size))

    def _cause(self) -> str:
        job = self._job
        teardown = job.teardown.reason if job and job.teardown else ""
        return self.stop_reason or teardown or (job.reason if job else "") or "its job ended"

    def _ended_with_worker(self) -> str:
        return f"was ended with its worker: {self._cause()}"
