"""One generation's rounds, from its meeting until the call is over or a newer one is due."""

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
    is_outdated: bool
    pace: float | None


class _LeaderDecision(Struct, frozen=True):
    regroup: bool = False
    owners: list[int] | None = None


class IterationLoop:
    """Between two rounds the leader may call a pause, in which all agree on how to go on."""

    def __init__(
        self,
        link: ControllerClient,
        view: View,
        schedule: TrainingOptions,
        replica: Replica,
        saver: AsyncCheckpointer,
    ) -> None:
        self._link, self._view, self._schedule = link, view, schedule
        self._replica, self._saver = replica, saver
        self._stopwatch = Watchdog()
        self._review_at = math.inf
        ranks = len(view.members)
        self._balancer = Balancer(ranks, most=2 * math.ceil(schedule.partitions / ranks))

    def run(
        self, mesh: Mesh, interrupt: Interrupt, shelf: PartitionCache, owners: list[int]
    ) -> WorkerGroup | None:
        """The team that finished the call's last round, or None if it is to regroup."""
        while True:
            plan = plan_reduction(owners, mesh.rank)
            generation, call = self._view.generation, self._stopwatch.call
            team = WorkerGroup(mesh, generation, plan, interrupt, self._wants_pause, call)
            if self._schedule.is_over(self._stamp()):
                return team
            share = [partition for span in plan.subtrees for partition in range(*span)]
            shelf.make_room_for(set(share))
            for partition in share:  # ahead of the round, since a load has no time limit
                team.check()
                shelf.get(partition)
            with self._at_work(team):
                verdict = self._work(team, shelf, owners)
            if verdict.owners is None:
                return None if verdict.regroup else team
            owners = verdict.owners

    def _work(self, team: WorkerGroup, shelf: PartitionCache, owners: list[int]) -> _LeaderDecision:
        is_over, stopwatch = self._schedule.is_over, self._stopwatch
        self._plan_review(team.mesh)
        while not is_over(stamp := self._stamp()):
            stopwatch.in_round = 0.0
            try:
                is_paused = self._replica.step(team, shelf)
            except PeerLost:
                self._link.present(begun=Reached(team.generation, stamp.rounds + 1))
                raise
            if is_paused and not is_over(self._stamp()):
                if (verdict := self._confer(team.mesh, owners)) != _LeaderDecision():
                    return verdict
                self._plan_review(team.mesh)
        return _LeaderDecision()

    def _wants_pause(self) -> bool:
        return self._is_outdated() or time.monotonic() >= self._review_at

    def _is_outdated(self) -> bool:
        return self._link.view.generation > self._view.generation

    def _plan_review(self, mesh: Mesh) -> None:
        if self._schedule.rebalance and mesh.size > 1:
            self._review_at = time.monotonic() + REVIEW_INTERVAL

    def _confer(self, mesh: Mesh, owners: list[int]) -> _LeaderDecision:
        """This also sees to it that nobody hangs up before everybody has the round."""
        ours = _Report(self._is_outdated(), self._stopwatch.pace())
        reports = [decode(data, _Report) for data in gather(mesh, encode(ours))]
        verdict = encode(self._decide(reports, owners)) if reports else None
        return decode(mesh.broadcast_message(verdict, 0), _LeaderDecision)

    def _decide(self, reports: list[_Report], owners: list[int]) -> _LeaderDecision:
        if any(report.is_outdated for report in reports):
            return _LeaderDecision(regroup=True)
        better = self._balancer.review(owners, [report.pace for report in reports])
        for rank, count in (Counter(owners) - Counter(better or owners)).items():
            slot = self._view.members[rank].slot
            warn(f"worker {slot} holds the rounds up, and gives {counted(count, 'partition')} away")
        return _LeaderDecision(owners=better)

    @contextmanager
    def _at_work(self, team: WorkerGroup) -> Iterator[None]:
        link, timeout = self._link, self._schedule.round_timeout
        with ExitStack() as duties:
            link.present(start=Reached(team.generation, self._stamp().rounds), timeout=timeout)
            duties.callback(link.present, start=None, timeout=None)
            if timeout is not None:
                duties.enter_context(self._stopwatch.watched(timeout, link.tell))
            if team.is_leader:
                duties.enter_context(self._leading())
            yield

    @contextmanager
    def _leading(self) -> Iterator[None]:
        link, view = self._link, self._view
        self._saver.on_duty = True
        link.progress = lambda: Progress(
            call=view.call,
            rounds=self._stamp().rounds,
            iterations=self._schedule.iterations,
            workers=len(view.members),
        )
        try:
            yield
        finally:
            link.report_progress()
            self._saver.on_duty, link.progress = False, lambda: None

    def _stamp(self) -> StateVersion:
        stamp = self._replica.stamp
        assert stamp is not None
        return stamp
