"""One worker's part in one call, through as many generations as it takes.

enter ─ load ─ wait for a generation ─ meet ─ rounds ─ commit ─ return
                 ▲          │            │      │
                 │        leave          │      │
                 └───── a peer is lost, or a newer generation is due
"""

import signal
from contextlib import ExitStack, closing
from functools import cache, partial

from shoal.backoff import ExponentialBackoff
from shoal.collective import Interrupt, Listener, Mesh, connect
from shoal.errors import CheckpointError, PeerLost
from shoal.records.membership import Commit, View
from shoal.training.checkpoint.async_checkpointer import AsyncCheckpointer, checkpoint_on_exit
from shoal.training.checkpoint.in_directory import DirectoryCheckpoints
from shoal.training.checkpoint.on_controller import ControllerCheckpoints
from shoal.training.controller_client import ControllerClient
from shoal.training.elastic.iteration_loop import IterationLoop
from shoal.training.elastic.recovery import MemberState, sync_state
from shoal.training.partitions import PartitionCache, home_blocks
from shoal.training.replica import Replica, Snapshot, StateSignature, StateVersion, TrainingOptions
from shoal.training.worker_environment import WorkerEnvironment, address_of, endpoint_of
from shoal.util.notices import warn

_COMMIT_TRIES = 20


class Membership:
    def __init__(
        self, link: ControllerClient, call: int, schedule: TrainingOptions, replica: Replica
    ) -> None:
        self._link = link
        self._slot = link.place.worker.slot
        self._call = call
        self._schedule = schedule
        self._replica = replica
        self._identity = StateSignature(schedule.partitions, schedule.seed, replica.shapes())
        capacity = -(-schedule.partitions // link.place.min_workers)
        self._shelf = PartitionCache(schedule.load, schedule.seed, capacity)
        self._vault = ControllerCheckpoints(link, call, self._identity)
        self._folder = (
            DirectoryCheckpoints(schedule.checkpoint, call, self._identity)
            if schedule.checkpoint
            else None
        )
        self._saver = AsyncCheckpointer(replica, self._save, schedule.checkpoint_every)

    def run(self) -> bool:
        """Bring the replica to the call's committed result. True if this worker is its leader."""
        link = self._link
        link.present(call=self._call, ready=None, holds_state=False, begun=None)
        self._load_ahead(link.wait(lambda _: True))
        link.present(ready=address_of(_listener(link.place)))
        tried = 0
        with ExitStack() as parting, self._saver, link.observed(self._save_if_asked):
            if self._folder is not None:  # on every member, since the leader may be gone
                parting.enter_context(checkpoint_on_exit(self._replica, self._folder.write))
            while (view := link.wait(partial(self._has_news, tried))).call <= self._call:
                if self._slot in view.leaving:
                    parting.close()  # leaving saves only if it must
                    self._leave()
                tried = view.generation
                try:
                    self._serve(view)
                except PeerLost as error:
                    link.present(stuck=tried, trouble=str(error))
        return self._take_result(view)

    def _load_ahead(self, view: View) -> None:
        """Load the share that this worker is likely to get, while the others go on working."""
        if view.call == self._call and self._slot in view.slots:
            blocks = home_blocks(self._schedule.partitions, len(view.slots))
            for partition in blocks[view.slots.index(self._slot)]:
                if self._link.view.call == self._call:
                    self._shelf.get(partition)

    def _has_news(self, tried: int, view: View) -> bool:
        is_member = any(member.slot == self._slot for member in view.members)
        is_new = view.generation > max(tried, view.broken)
        return view.call > self._call or self._slot in view.leaving or (is_member and is_new)

    def _serve(self, view: View) -> None:
        """Take part in one generation, until it has committed the call or is replaced."""
        link, generation = self._link, view.generation
        interrupt = Interrupt()
        mesh: Mesh | None = None

        def interrupt_if_over(latest: View | None) -> None:
            # Members that are not yet connected have no round boundary to wait for.
            if latest is None or latest.broken >= generation:
                interrupt.set(f"generation {generation} is over")
            elif mesh is None and latest.generation > generation:
                interrupt.set(f"generation {generation} was replaced")

        rank = [member.slot for member in view.members].index(self._slot)
        peers = [endpoint_of(member.address) for member in view.members]
        with link.observed(interrupt_if_over):
            listener = _listener(link.place)
            mesh = connect(
                listener, rank, peers, generation=generation, interrupt=interrupt, timeout=None
            )
            with closing(mesh):
                rounds = IterationLoop(link, view, self._schedule, self._replica, self._saver)
                if team := rounds.run(mesh, interrupt, self._shelf, self._meet(mesh, view)):
                    if team.is_leader:
                        self._commit()
                    # Waiting on the leader, and not only on the controller, sees it give up.
                    mesh.broadcast_message(b"", team.plan.root)

    def _meet(self, mesh: Mesh, view: View) -> list[int]:
        schedule = self._schedule
        settings: dict[str, bool | int | str | None] = {
            "iterations": schedule.iterations,
            "threads": schedule.threads,
            "chunk_bytes": schedule.chunk_bytes,
            "reduce": schedule.reduce,
            "rebalance": schedule.rebalance,
        }
        standing = MemberState(self._identity, settings, self._replica.stamp, self._shelf.loaded)
        owners = sync_state(mesh, view, standing, self._replica, partial(self._resume, view))
        self._link.present(holds_state=True)
        return owners

    def _resume(self, view: View) -> Snapshot:
        if self._folder is not None:
            snapshot = self._folder.read(view.generation, self._schedule.iterations)
        else:
            snapshot = None if view.saved is None else self._vault.read(view.generation)[0]
        if snapshot is None:
            snapshot = Snapshot(StateVersion(0, view.generation), self._replica.initial_state())
        if snapshot.stamp.rounds < (view.saved or 0):
            warn(
                f"the save of round {view.saved} is not to be found, so the job goes on from round "
                f"{snapshot.stamp.rounds}. A checkpoint= folder must be one that all nodes share."
            )
        return snapshot

    def _save(self, snapshot: Snapshot) -> None:
        if self._folder is None:
            self._vault.write(snapshot)
        else:
            self._folder.write(snapshot)
            self._vault.note_saved_elsewhere(snapshot.stamp.rounds)

    def _save_if_asked(self, view: View | None) -> None:
        # The round in flight may outlast the grace, so the one before it is saved at once.
        if view is not None and view.saver == self._slot:
            self._saver.hurry()

    def _commit(self) -> None:
        if self._folder is not None:
            self._saver.save(is_last=True)
        snapshot = self._replica.snapshot()
        rounds, generation, _ = snapshot.stamp
        commit = Commit(rounds=rounds, generation=generation, leader=self._slot)
        backoff = ExponentialBackoff(maximum=30.0)
        for tries_left in reversed(range(_COMMIT_TRIES)):
            try:
                self._vault.write(snapshot, commit)
            except (OSError, CheckpointError) as error:
                if not tries_left:
                    raise CheckpointError(f"the result could not be stored: {error}") from None
                warn(f"could not store the result, and will try again: {error}")
                backoff.sleep()
            else:
                return

    def _take_result(self, view: View) -> bool:
        commit, stamp = view.last_commit, self._replica.stamp
        is_latest = commit is not None and view.call == self._call + 1
        if commit and is_latest and stamp and stamp[:2] == (commit.rounds, commit.generation):
            return commit.leader == self._slot
        snapshot, leader = self._vault.read(view.generation)
        if snapshot is None:
            raise CheckpointError(f"the controller has lost the result of call {self._call}.")
        self._replica.adopt(snapshot)
        return leader == self._slot

    def _leave(self) -> None:
        """Exit once the state is safe: with a worker that stays, or else in a save."""
        stamp = self._replica.stamp
        if stamp is not None:
            view = self._link.wait(
                lambda view: view.saver in (None, self._slot) or (view.saved or 0) >= stamp.rounds
            )
            if view.saver == self._slot and (view.saved or 0) < stamp.rounds:
                self._saver.save(is_last=True)
        self._link.present(left=True)
        self._link.wait(lambda _: True)
        # Not 0, so that a wrapper script does not go on as though the training were over.
        raise SystemExit(128 + signal.SIGTERM)


@cache
def _listener(place: WorkerEnvironment) -> Listener:
    return place.listen()
