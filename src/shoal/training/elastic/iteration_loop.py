"""The iteration loop of one generation, that is, of one fixed set of connected workers."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from msgspec import Struct

from shoal.collective import Interrupt, Mesh
from shoal.collective.algorithms.reduction_order import plan_reduction
from shoal.errors import PeerLost
from shoal.protocol.codec import decode, encode
from shoal.records.jobs import Progress
from shoal.records.membership import Reached, View
from shoal.training.checkpoint.async_checkpointer import AsyncCheckpointer
from shoal.training.controller_client import ControllerClient
from shoal.training.elastic.rebalance import REVIEW_INTERVAL, Balancer
from shoal.training.elastic.watchdog import Watchdog
from shoal.training.partitions import PartitionCache
from shoal.training.replica import Replica, StateVersion, TrainingOptions
from shoal.training.worker_group import WorkerGroup, gather
from shoal.util.notices import warn
from shoal.util.units import counted


class _Report(Struct, frozen=True):
    """What a worker tells rank 0 in a pause. `pace` is its seconds for one partition."""

    is_outdated: bool
    pace: float | None


class _LeaderDecision(Struct, frozen=True):
    """How to go on after a pause: in a new generation, with new partition owners, or as before."""

    regroup: bool = False
    owners: list[int] | None = None


class IterationLoop:
    """Runs iterations until training is finished or the job's membership changes.

    Between two iterations the leader may call a pause, in which the workers agree whether to move
    to a newer generation or to rebalance their partitions.
    """

    def __init__(
        self,
        client: ControllerClient,
        view: View,
        options: TrainingOptions,
        replica: Replica,
        checkpointer: AsyncCheckpointer,
    ) -> None:
        self._client, self._view, self._options = client, view, options
        self._replica, self._checkpointer = replica, checkpointer
        self._watchdog = Watchdog()
        self._review_at = math.inf
        ranks = len(view.members)
        self._balancer = Balancer(ranks, most=2 * math.ceil(options.partitions / ranks))

    def run(
        self, mesh: Mesh, interrupt: Interrupt, cache: PartitionCache, owners: list[int]
    ) -> WorkerGroup | None:
        """Run the loop. Return the group that finished training, or None for a new generation.

        `owners` has the rank that owns each partition.
        """
        while True:
            plan = plan_reduction(owners, mesh.rank)
            generation, call = self._view.generation, self._watchdog.call
            group = WorkerGroup(mesh, generation, plan, interrupt, self._wants_pause, call)
            if self._options.is_over(self._version()):
                return group
            share = [partition for span in plan.subtrees for partition in range(*span)]
            cache.evict_for(set(share))
            for partition in share:  # before the iteration, since a load has no time limit
                group.check()
                cache.get(partition)
            with self._iterating(group):
                decision = self._iterate(group, cache, owners)
            if decision.owners is None:
                return None if decision.regroup else group
            owners = decision.owners

    def _iterate(
        self, group: WorkerGroup, cache: PartitionCache, owners: list[int]
    ) -> _LeaderDecision:
        """Run iterations until training is finished or a pause decides on a change."""
        is_over, watchdog = self._options.is_over, self._watchdog
        self._schedule_review(group.mesh)
        while not is_over(version := self._version()):
            watchdog.iteration_seconds = 0.0
            try:
                is_paused = self._replica.step(group, cache)
            except PeerLost:
                self._client.report_presence(begun=Reached(group.generation, version.rounds + 1))
                raise
            if is_paused and not is_over(self._version()):
                if (decision := self._agree_in_pause(group.mesh, owners)) != _LeaderDecision():
                    return decision
                self._schedule_review(group.mesh)
        return _LeaderDecision()

    def _wants_pause(self) -> bool:
        return self._is_outdated() or time.monotonic() >= self._review_at

    def _is_outdated(self) -> bool:
        return self._client.view.generation > self._view.generation

    def _schedule_review(self, mesh: Mesh) -> None:
        if self._options.rebalance and mesh.size > 1:
            self._review_at = time.monotonic() + REVIEW_INTERVAL

    def _agree_in_pause(self, mesh: Mesh, owners: list[int]) -> _LeaderDecision:
        """Gather every worker's report on rank 0, and broadcast its decision.

        This also ensures that no worker disconnects before all have finished the iteration.
        """
        ours = _Report(self._is_outdated(), self._watchdog.pace())
        reports = [decode(data, _Report) for data in gather(mesh, encode(ours))]
        decision = encode(self._decide(reports, owners)) if reports else None
        return decode(mesh.broadcast_message(decision, 0), _LeaderDecision)

    def _decide(self, reports: list[_Report], owners: list[int]) -> _LeaderDecision:
        if any(report.is_outdated for report in reports):
            return _LeaderDecision(regroup=True)
        better = self._balancer.review(owners, [report.pace for report in reports])
        for rank, count in (Counter(owners) - Counter(better or owners)).items():
            slot = self._view.members[rank].slot
            warn(f"worker {slot} slows training down, and gives {counted(count, 'partition')} away")
        return _LeaderDecision(owners=better)

    @contextmanager
    def _iterating(self, group: WorkerGroup) -> Iterator[None]:
        """Report this worker as iterating, and run its watchdog and any duties of the leader."""
        client, timeout = self._client, self._options.round_timeout
        with ExitStack() as stack:
            client.report_presence(
                start=Reached(group.generation, self._version().rounds), timeout=timeout
            )
            stack.callback(client.report_presence, start=None, timeout=None)
            if timeout is not None:
                stack.enter_context(self._watchdog.watching(timeout, client.try_send))
            if group.is_leader:
                stack.enter_context(self._leading())
            yield

    @contextmanager
    def _leading(self) -> Iterator[None]:
        """Turn on periodic checkpoints and progress reports, which only the leader makes."""
        client, view = self._client, self._view
        self._checkpointer.is_periodic = True
        client.progress = lambda: Progress(
            call=view.call,
            rounds=self._version().rounds,
            iterations=self._options.iterations,
            workers=len(view.members),
        )
        try:
            yield
        finally:
            client.report_progress()
            self._checkpointer.is_periodic, client.progress = False, lambda: None

    def _version(self) -> StateVersion:
        version = self._replica.version
        assert version is not None
        return version
