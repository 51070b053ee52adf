"""A worker's membership in a call that a job's workers make together.

The controller starts a new generation whenever the set of workers changes.

enter ─ load ─ wait for a generation ─ sync ─ step ─ commit ─ return
                 ▲          │            │      │
                 │        leave          │      │
                 └───── a peer is lost, or a newer generation is due

An exchange ends with a barrier, which a worker enters only when it has the result. So if any worker
has left an exchange, every survivor has its result, and need only be told in the next sync to keep
it. Otherwise they all make the exchange again.
"""

import signal
from collections.abc import Callable, Generator
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from shoal.errors import InvalidArgument, Mismatch, PeerLost
from shoal.records.membership import Reached, View
from shoal.training.checkpoint.async_checkpointer import AsyncCheckpointer, checkpoint_on_exit
from shoal.training.checkpoint.of_job import JobCheckpoints
from shoal.training.controller_client import ControllerClient
from shoal.training.elastic.call import Call, Combine, Work
from shoal.training.elastic.comparison import Comparison
from shoal.training.elastic.generation import Generation, Next, listener_of
from shoal.training.elastic.recovery import MemberState, sync_state
from shoal.training.partitions import PartitionCache, home_blocks
from shoal.training.replica import Replica, StateSignature, TrainingOptions
from shoal.training.worker_environment import address_of
from shoal.training.worker_group import WorkerGroup

T = TypeVar("T")


class Membership(Call):
    """Takes one worker of a job through one call, recovering from lost peers.

    `follows_unfinished` says that an exception ended this process's previous call.
    """

    def __init__(
        self,
        client: ControllerClient,
        call: int,
        signature: StateSignature,
        options: TrainingOptions,
        replica: Replica,
        follows_unfinished: bool,
    ) -> None:
        super().__init__()
        capacity = -(-options.partitions // client.env.min_workers)
        self.cache = PartitionCache(options.load, options.seed, capacity)
        self._client, self._slot, self._call = client, client.env.worker.slot, call
        self._signature, self._options, self._replica = signature, options, replica
        self._follows_unfinished = follows_unfinished
        self._comparison = Comparison(replica)
        self._on_exit = ExitStack()
        self._generation: Generation | None = None
        self._tried = 0  # the last generation that this worker tried to join
        self._share: list[int] = []  # the partitions that it owned last
        self._exchanges = 0  # those that it has finished in the current step
        self._is_in_exchange = False
        self._is_overtaken = False  # another worker has left the exchange that this one is in

    def enter(self) -> None:
        client, replica, resources = self._client, self._replica, self.resources
        self._checkpoints = JobCheckpoints(
            client, self._call, self._signature, self._options, replica
        )
        interval = self._options.checkpoint_every
        self._checkpointer = AsyncCheckpointer(replica, self._checkpoints.save, interval)
        client.report_presence(call=self._call, ready=None, holds_state=False, begun=None)
        view = client.wait(lambda _: True)
        if self._follows_unfinished or view.call < self._call:
            self._refuse_repeat(view)
        self._preload(view)
        client.report_presence(ready=address_of(listener_of(client.env)))
        resources.enter_context(self._on_exit)
        resources.enter_context(self._checkpointer)
        resources.enter_context(client.observing(self._save_if_asked))
        resources.callback(self._disconnect)
        if directory := self._checkpoints.directory:  # on every member: the leader may be gone
            self._on_exit.enter_context(checkpoint_on_exit(replica, directory.write))
            self._on_exit.callback(directory.remove_markers)

    def begin_step(self) -> bool:
        self._exchanges = 0
        while generation := self._generation or self._join():
            try:
                match generation.pass_boundary():
                    case Next.STEP:
                        self._use(generation.group)
                        return True
                    case Next.SYNC:
                        self._sync(generation)
                        continue
                    case Next.COMMIT:
                        self._commit(generation)
                self._disconnect()
            except PeerLost as error:
                self._recover(error)
        self._on_exit.close()
        self.is_leader = self._checkpoints.take_result(self._client.view)
        self.resources.close()
        return False

    def attempt(self, step: Callable[[WorkerGroup], bool]) -> None:
        assert self._generation is not None
        try:
            self._generation.is_pause_due = step(self.group)
        except (PeerLost, Mismatch) as error:
            self._abandon_step(error)

    def exchange(self, work: Work, combine: Combine[T]) -> Generator[int, None, T]:
        self._is_in_exchange, self._is_overtaken = True, False
        results: list[T] = []
        while True:
            generation = self._join()
            self._use(generation.group if generation else self._last_worker())
            # Without a result, this worker has taken another path, which the exchange will report.
            if self._is_overtaken and results:
                break
            results.clear()
            try:
                yield from work(self.group)
                result, wants_pause = combine(self.group)
                results.append(result)
                del result
                if generation is not None:
                    if self.group.mesh.size > 1:
                        self.group.all_gather("has the result of an exchange")
                    generation.is_pause_due |= wants_pause
                break
            except (PeerLost, Mismatch) as error:
                self._abandon_step(error)
        self._exchanges += 1
        self._is_in_exchange = False
        return results.pop()

    def _use(self, group: WorkerGroup) -> None:
        self.group, self.is_leader, self._share = group, group.is_leader, group.share

    def _last_worker(self) -> WorkerGroup:
        """Return the group in which a leaving worker finishes its step, so that it can save it."""
        if self._client.view.call > self._call:  # the others have gone on without this worker
            raise SystemExit(128 + signal.SIGTERM)
        return WorkerGroup.alone(self._options.partitions)

    def _join(self) -> Generation | None:
        """Return the generation that this worker trains in, and wait for one if it has none.

        Return None if the call is committed, or if the worker must finish its step and then leave.
        """
        client = self._client
        while self._generation is None:
            view = client.wait(self._needs_action)
            if view.call > self._call:
                return None
            if self._slot in view.leaving:
                self._leave()
                return None
            self._tried = view.generation
            try:
                self._generation = generation = Generation(
                    client, view, self._options, self._replica, self.cache
                )
                generation.connect(self._checkpointer, self._comparison)
                self._sync(generation)
            except PeerLost as error:
                self._recover(error)
        return self._generation

    def _needs_action(self, view: View) -> bool:
        """Return whether the call is committed, or this worker must leave or join a generation."""
        is_member = any(member.slot == self._slot for member in view.members)
        is_new = view.generation > max(self._tried, view.broken)
        return view.call > self._call or self._slot in view.leaving or (is_member and is_new)

    def _abandon_step(self, error: PeerLost | Mismatch) -> None:
        """Recover from a peer's loss in a step. Workers that differ cannot go on, or be saved."""
        if isinstance(error, Mismatch):
            self._replica.discard()
            raise error
        self._client.report_presence(begun=Reached(self._tried, self._replica.rounds + 1))
        self._recover(error)

    def _recover(self, error: PeerLost) -> None:
        """End this worker's part in the generation, and ask for a new one."""
        self._disconnect()
        self._client.report_presence(stuck=self._tried, trouble=str(error))

    def _disconnect(self) -> None:
        generation, self._generation = self._generation, None
        if generation is not None:
            generation.close()

    def _sync(self, generation: Generation) -> None:
        """Sync with the generation's members, until this worker has the state and is admitted."""
        mesh, view, checkpoints = generation.mesh, generation.view, self._checkpoints
        resume = partial(checkpoints.resume, view)
        while True:
            ours = self._member_state(checkpoints.place_marker() if mesh.rank else None)
            decision = sync_state(mesh, view, ours, self._replica, resume, checkpoints.sees_marker)
            checkpoints.record_sharing(decision.is_shared, may_warn=mesh.rank == 0)
            if mesh.rank in decision.admitted:
                break
        self._is_overtaken = mesh.rank in decision.overtaken
        self._client.report_presence(holds_state=True)
        generation.begin(decision)

    def _member_state(self, marker: str | None) -> MemberState:
        options, exchange = self._options, self._exchanges if self._is_in_exchange else None
        # Without partitions' data, all that ties a worker to its share is the step's partial sums.
        loaded = self.cache.loaded if options.load else self._share * self._is_in_exchange
        return MemberState(
            self._signature, options.settings(), self._replica.version, loaded, marker, exchange
        )

    def _commit(self, generation: Generation) -> None:
        group = generation.group
        if group.is_leader:
            self._checkpoints.commit(generation.resumed)
        # Wait on the leader as well as the controller, to notice if its commit fails.
        group.mesh.broadcast_message(b"", group.leader)

    def _refuse_repeat(self, view: View) -> None:
        """End a call that follows an unfinished one, in which the other workers may still be."""
        if self._slot in view.leaving:  # the script caught the `SystemExit` by which it left
            self._leave()
        raise InvalidArgument(
            "this worker's previous call of run.steps, train or iterate did not finish, and in a "
            "job it cannot be made again. Let the exception end the script: with checkpoint=, the "
            "next run resumes the call."
        )

    def _preload(self, view: View) -> None:
        """Load the partitions that this worker is likely to own, while the others keep training."""
        if view.call == self._call and self._slot in view.slots:
            blocks = home_blocks(self._options.partitions, len(view.slots))
            for partition in blocks[view.slots.index(self._slot)]:
                if self._client.view.call == self._call:
                    self.cache.get(partition)

    def _save_if_asked(self, view: View | None) -> None:
        # The current iteration may outlast the grace period, so the previous one is saved at once.
        if view is not None and view.saver == self._slot:
            self._checkpointer.save_soon()

    def _leave(self) -> None:
        """Exit as the controller asked, once the state is on a remaining worker or checkpointed.

        This returns only if the worker must save, and cannot until it has finished its step.
        """
        version = self._replica.version
        if version is not None:
            view = self._client.wait(
                lambda view: view.saver in (None, self._slot) or (view.saved or 0) >= version.rounds
            )
            if view.saver == self._slot and (view.saved or 0) < version.rounds:
                if self._is_in_exchange and not self._replica.has_snapshot():
                    return
                self._checkpointer.save(is_last=True)
        self._on_exit.close()  # the state is safe, so the exit needs no checkpoint
        self._client.report_presence(left=True)
        self._client.wait(lambda _: True)
        # Not 0, so that a wrapper script does not go on as though the training were over.
        raise SystemExit(128 + signal.SIGTERM)
