"""One generation, that is, one fixed set of connected workers, and what it does between steps."""

import enum
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cache

from msgspec import Struct

from shoal.collective import Interrupt, Listener, Mesh, connect
from shoal.errors import Mismatch
from shoal.protocol.codec import decode, encode
from shoal.records.jobs import Progress
from shoal.records.membership import Reached, View
from shoal.training.checkpoint.async_checkpointer import AsyncCheckpointer
from shoal.training.controller_client import ControllerClient
from shoal.training.elastic.comparison import Comparison
from shoal.training.elastic.rebalance import REVIEW_INTERVAL, Balancer
from shoal.training.elastic.recovery import SyncDecision
from shoal.training.partitions import PartitionCache
from shoal.training.replica import Replica, TrainingOptions
from shoal.training.worker_environment import WorkerEnvironment, endpoint_of
from shoal.training.worker_group import WorkerGroup
from shoal.util.notices import warn
from shoal.util.units import counted


class Next(enum.Enum):
    """What follows the boundary between two steps."""

    STEP = enum.auto()
    SYNC = enum.auto()  # again among the same members, to admit those that wait
    REGROUP = enum.auto()
    COMMIT = enum.auto()


class _Report(Struct, frozen=True):
    """What a worker tells the others in a pause. `pace` is its seconds for one partition."""

    is_outdated: bool
    wants_comparison: bool
    wants_review: bool
    pace: float | None


class Generation:
    """One worker's connections to a generation, and its duties while it trains in it.

    Any worker may ask for a pause after a step. In it all agree whether to compare their states,
    to rebalance their partitions or to move to a newer generation.
    """

    mesh: Mesh  # to all members
    group: WorkerGroup  # of the members that are admitted
    resumed: int  # the iteration at which they began

    def __init__(
        self,
        client: ControllerClient,
        view: View,
        options: TrainingOptions,
        replica: Replica,
        cache: PartitionCache,
    ) -> None:
        self.view = view
        self.is_pause_due = False
        self._client, self._options, self._replica, self._cache = client, options, replica, cache
        self._interrupt = Interrupt()
        self._connections, self._duties = ExitStack(), ExitStack()
        self._review_at = math.inf

    def connect(self, checkpointer: AsyncCheckpointer, comparison: Comparison) -> None:
        self._checkpointer, self._comparison = checkpointer, comparison
        client, members, number = self._client, self.view.members, self.view.generation
        is_connected = False

        def interrupt_if_over(latest: View | None) -> None:
            # Members that are not yet connected have no iteration boundary to wait for.
            if latest is None or latest.broken >= number:
                self._interrupt.set(f"generation {number} is over")
            elif not is_connected and latest.generation > number:
                self._interrupt.set(f"generation {number} was replaced")

        self._connections.enter_context(client.observing(interrupt_if_over))
        self.mesh = connect(
            listener_of(client.env),
            [member.slot for member in members].index(client.env.worker.slot),
            [endpoint_of(member.address) for member in members],
            generation=number,
            interrupt=self._interrupt,
            timeout=None,
        )
        is_connected = True
        self._connections.enter_context(closing(self.mesh))

    def close(self) -> None:
        with self._connections:
            self._duties.close()

    def begin(self, decision: SyncDecision) -> None:
        """Form the group that a sync has decided on."""
        admitted, self.resumed = decision.admitted, self._replica.rounds
        most = 2 * math.ceil(self._options.partitions / len(admitted))
        self._balancer = Balancer(len(admitted), most)
        self.group = WorkerGroup(
            self.mesh.subset(admitted),
            self.view.generation,
            decision.owners,
            [self.view.members[rank].slot for rank in admitted],
            self._interrupt,
            self._wants_pause,
            is_provisional=decision.is_provisional,
        )
        # A worker that was just given the state shows at once whether it took all of it.
        self.is_pause_due = bool(decision.behind) and self._compares()
        if self.is_pause_due:
            self._comparison.restart()
        self._take_share()

    def pass_boundary(self) -> Next:
        """Pause if the last step asked for that, and return what follows."""
        self.group.watchdog.reset()
        is_over = self._replica.is_over()
        if not (is_over or self.is_pause_due):
            return Next.STEP
        self.is_pause_due = False
        try:
            return self._pause(is_over)
        except Mismatch:
            self._replica.discard()
            raise

    def _pause(self, is_over: bool) -> Next:
        """Agree on what follows. No worker disconnects before all have finished the step."""
        group, steps = self.group, counted(self._replica.rounds, "step")
        must_save = self._must_save()
        wants_review = time.monotonic() >= self._review_at
        ours = _Report(
            self._is_outdated(),
            must_save or self._comparison.is_due(self._replica.rounds),
            wants_review,
            group.watchdog.pace(),
        )
        topic = f"ended its loop after {steps}" if is_over else f"went on after {steps}"
        reports = [decode(bytes(data), _Report) for data in group.all_gather(topic, encode(ours))]
        is_outdated = any(report.is_outdated for report in reports)
        is_wanted = is_over or is_outdated or any(report.wants_comparison for report in reports)
        if is_wanted and self._compares():
            self._comparison.run(group)
        if is_over:
            self._duties.close()
            return Next.COMMIT
        if must_save:
            self._checkpointer.save_soon(self._replica.snapshot())
        if is_outdated:
            return Next.REGROUP
        if group.is_provisional:
            self._duties.close()
            return Next.SYNC
        if any(report.wants_review for report in reports):
            self._review([report.pace for report in reports])
        return Next.STEP

    def _wants_pause(self) -> bool:
        return (
            self.group.is_provisional
            or self._is_outdated()
            or time.monotonic() >= self._review_at
            or (self._replica.may_diverge and self._must_check())
        )

    def _must_check(self) -> bool:
        """Return whether the states must be compared after this step."""
        rounds = self._replica.rounds + 1
        return self._must_save() or (self._compares() and self._comparison.is_due(rounds))

    def _is_outdated(self) -> bool:
        return self._client.view.generation > self.view.generation

    def _compares(self) -> bool:
        return self._replica.may_diverge and self.group.mesh.size > 1

    def _must_save(self) -> bool:
        """Return whether a periodic checkpoint is due that must be taken between steps."""
        return self._replica.may_diverge and self.group.is_leader and self._checkpointer.is_due()

    def _review(self, paces: Sequence[float | None]) -> None:
        """Move partitions away from a slow worker. Every worker computes the same answer."""
        group = self.group
        better = self._balancer.review(group.owners, paces)
        if better is None:
            self._schedule_review()
            return
        if group.mesh.rank == 0:
            for rank, count in (Counter(group.owners) - Counter(better)).items():
                given = counted(count, "partition")
                warn(f"worker {group.slots[rank]} slows training down, and gives {given} away")
        self.group = replace(group, owners=better)
        self._take_share()

    def _schedule_review(self) -> None:
        is_needed = self._options.rebalance and self.group.mesh.size > 1
        self._review_at = time.monotonic() + REVIEW_INTERVAL if is_needed else math.inf

    def _take_share(self) -> None:
        """Load the partitions that this worker owns, and take up its duties."""
        self._duties.close()
        if self._replica.is_over():
            return
        self._cache.evict_for(set(self.group.share))
        for partition in self.group.share:  # before the step, since a load has no time limit
            self.group.check()
            self._cache.get(partition)
        self._duties.enter_context(self._iterating())
        self._schedule_review()

    @contextmanager
    def _iterating(self) -> Iterator[None]:
        """Report this worker as iterating, and run its watchdog and any duties of the leader."""
        client, group, timeout = self._client, self.group, self._options.round_timeout
        with ExitStack() as stack:
            start = Reached(group.generation, self._replica.rounds)
            client.report_presence(start=start, timeout=timeout)
            stack.callback(client.report_presence, start=None, timeout=None)
            if timeout is not None:
                stack.enter_context(group.watchdog.watching(timeout, client.try_send))
            if group.is_leader:
                stack.enter_context(self._leading())
            yield

    @contextmanager
    def _leading(self) -> Iterator[None]:
        """Turn on periodic checkpoints and progress reports, which only the leader makes."""
        client, workers = self._client, self.group.mesh.size
        self._checkpointer.is_periodic = not self._compares()
        client.progress = lambda: Progress(
            call=self.view.call,
            rounds=self._replica.rounds,
            iterations=self._options.iterations,
            workers=workers,
        )
        try:
            yield
        finally:
            client.report_progress()
            self._checkpointer.is_periodic, client.progress = False, lambda: None


@cache
def listener_of(env: WorkerEnvironment) -> Listener:
    return env.listen()
