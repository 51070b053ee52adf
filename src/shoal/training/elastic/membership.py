"""A worker's membership in an elastic call of `iterate` or `train`.

The controller starts a new generation whenever the set of workers changes.

enter ─ load ─ wait for a generation ─ sync ─ iterate ─ commit ─ return
                 ▲          │            │      │
                 │        leave          │      │
                 └───── a peer is lost, or a newer generation is due
"""

import signal
from contextlib import ExitStack, closing
from functools import cache, partial

from shoal.backoff import ExponentialBackoff
from shoal.collective import Interrupt, Listener, Mesh, connect
from shoal.errors import CheckpointError, InvalidArgument, PeerLost
from shoal.records.membership import Commit, View
from shoal.training.checkpoint.async_checkpointer import (
    AsyncCheckpointer,
    checkpoint_on_exit,
    write_last,
)
from shoal.training.checkpoint.in_directory import DirectoryCheckpoints
from shoal.training.checkpoint.on_controller import ControllerCheckpoints
from shoal.training.controller_client import ControllerClient
from shoal.training.elastic.iteration_loop import IterationLoop
from shoal.training.elastic.recovery import MemberState, sync_state
from shoal.training.partitions import PartitionCache, home_blocks
from shoal.training.replica import Replica, Snapshot, StateSignature, TrainingOptions
from shoal.training.worker_environment import WorkerEnvironment, address_of, endpoint_of
from shoal.util.notices import warn

_COMMIT_TRIES = 20


class Membership:
    """Takes one worker through one `iterate` or `train` call, recovering from lost peers."""

    def __init__(
        self, client: ControllerClient, call: int, options: TrainingOptions, replica: Replica
    ) -> None:
        self._client = client
        self._slot = client.env.worker.slot
        self._call = call
        self._options = options
        self._replica = replica
        self._signature = StateSignature(options.partitions, options.seed, replica.shapes())
        capacity = -(-options.partitions // client.env.min_workers)
        self._cache = PartitionCache(options.load, options.seed, capacity)
        self._on_controller = ControllerCheckpoints(client, call, self._signature)
        self._directory = (
            DirectoryCheckpoints(options.checkpoint, call, self._signature)
            if options.checkpoint
            else None
        )
        self._checkpointer = AsyncCheckpointer(replica, self._save, options.checkpoint_every)
        self._is_shared = True  # every member so far has had the same directory

    def run(self, follows_unfinished: bool) -> bool:
        """Bring the replica to the call's committed result. Return whether this worker led it.

        `follows_unfinished` says that an exception ended this process's previous call.
        """
        client = self._client
        client.report_presence(call=self._call, ready=None, holds_state=False, begun=None)
        view = client.wait(lambda _: True)
        if follows_unfinished or view.call < self._call:
            self._refuse_repeat(view)
        self._preload(view)
        client.report_presence(ready=address_of(_listener(client.env)))
        tried = 0
        with ExitStack() as on_exit, self._checkpointer, client.observing(self._save_if_asked):
            if self._directory is not None:  # on every member, since the leader may be gone
                on_exit.enter_context(checkpoint_on_exit(self._replica, self._directory.write))
                on_exit.callback(self._directory.remove_markers)
            while (view := client.wait(partial(self._needs_action, tried))).call <= self._call:
                if self._slot in view.leaving:
                    on_exit.close()  # `_leave` writes a checkpoint only if one is needed
                    self._leave()
                tried = view.generation
                try:
                    self._run_generation(view)
                except PeerLost as error:
                    client.report_presence(stuck=tried, trouble=str(error))
        is_leader = self._load_result(view)
        if self._directory is not None and not self._is_shared:
            write_last(self._replica, self._directory.write)
        return is_leader

    def _refuse_repeat(self, view: View) -> None:
        """End a call that follows an unfinished one, in which the other workers may still be."""
        if self._slot in view.leaving:  # the script caught the `SystemExit` by which it left
            self._leave()
        raise InvalidArgument(
            "this worker's previous call of iterate or train did not finish, and in a job it "
            "cannot be made again. Let the exception end the script: with checkpoint=, the next "
            "run resumes the call."
        )

    def _preload(self, view: View) -> None:
        """Load the partitions that this worker is likely to own, while the others keep training."""
        if view.call == self._call and self._slot in view.slots:
            blocks = home_blocks(self._options.partitions, len(view.slots))
            for partition in blocks[view.slots.index(self._slot)]:
                if self._client.view.call == self._call:
                    self._cache.get(partition)

    def _needs_action(self, tried: int, view: View) -> bool:
        """Return whether the call is committed, or this worker must leave or join a generation."""
        is_member = any(member.slot == self._slot for member in view.members)
        is_new = view.generation > max(tried, view.broken)
        return view.call > self._call or self._slot in view.leaving or (is_member and is_new)

    def _run_generation(self, view: View) -> None:
        """Connect to one generation and train, until it commits the result or is replaced."""
        client, generation = self._client, view.generation
        interrupt = Interrupt()
        mesh: Mesh | None = None

        def interrupt_if_over(latest: View | None) -> None:
            # Members that are not yet connected have no iteration boundary to wait for.
            if latest is None or latest.broken >= generation:
                interrupt.set(f"generation {generation} is over")
            elif mesh is None and latest.generation > generation:
                interrupt.set(f"generation {generation} was replaced")

        rank = [member.slot for member in view.members].index(self._slot)
        peers = [endpoint_of(member.address) for member in view.members]
        with client.observing(interrupt_if_over):
            listener = _listener(client.env)
            mesh = connect(
                listener, rank, peers, generation=generation, interrupt=interrupt, timeout=None
            )
            with closing(mesh):
                loop = IterationLoop(client, view, self._options, self._replica, self._checkpointer)
                owners = self._sync_state(mesh, view)
                assert self._replica.version is not None
                resumed = self._replica.version.rounds
                if group := loop.run(mesh, interrupt, self._cache, owners):
                    if group.is_leader:
                        self._commit(resumed)
                    # Wait on the leader as well as the controller, to notice if its commit fails.
                    mesh.broadcast_message(b"", group.plan.root)

    def _sync_state(self, mesh: Mesh, view: View) -> list[int]:
        """Sync state with the other members, and return the rank that owns each partition."""
        options = self._options
        settings: dict[str, bool | int | str | None] = {
            "iterations": options.iterations,
            "threads": options.threads,
            "chunk_bytes": options.chunk_bytes,
            "reduce": options.reduce,
            "rebalance": options.rebalance,
        }
        marker = self._directory.place_marker() if self._directory and mesh.rank else None
        member_state = MemberState(
            self._signature, settings, self._replica.version, self._cache.loaded, marker
        )
        owners, is_shared = sync_state(
            mesh, view, member_state, self._replica, partial(self._resume, view), self._sees_marker
        )
        if self._directory is not None:
            self._directory.remove_markers()
        if self._is_shared and not is_shared and mesh.rank == 0:
            warn(
                "the workers do not share one checkpoint= directory, so this job also keeps its "
                "checkpoints on the controller. A later run can resume only on a node that has "
                "the file."
            )
        self._is_shared &= is_shared
        self._client.report_presence(holds_state=True)
        return owners

    def _sees_marker(self, marker: str | None) -> bool:
        if self._directory is None or marker is None:
            return self._directory is None and marker is None
        return not marker or self._directory.has_marker(marker)

    def _resume(self, view: View) -> Snapshot:
        """Return the latest checkpoint or else the initial state, when no member has a state."""
        saved = None
        if self._directory is not None:
            saved = self._directory.read(view.generation, self._options.iterations)
        if view.saved is not None and (saved is None or saved.version.rounds < view.saved):
            found = saved, self._on_controller.read(view.generation).snapshot
            saved = max(filter(None, found), key=lambda one: one.version, default=None)
        snapshot = self._replica.starting_point(saved, view.generation)
        if snapshot.version.rounds < (view.saved or 0):
            warn(
                f"the checkpoint of iteration {view.saved} is missing, so the job goes on from "
                f"iteration {snapshot.version.rounds}. A checkpoint= directory must be one that "
                "all nodes share."
            )
        return snapshot

    def _save(self, snapshot: Snapshot) -> None:
        if self._directory is None:
            self._on_controller.write(snapshot)
            return
        self._directory.write(snapshot)
        if self._is_shared:
            self._on_controller.report_saved_in_directory(snapshot.version.rounds)
        else:
            self._on_controller.write(snapshot)

    def _save_if_asked(self, view: View | None) -> None:
        # The current iteration may outlast the grace period, so the previous one is saved at once.
        if view is not None and view.saver == self._slot:
            self._checkpointer.save_soon()

    def _commit(self, resumed: int) -> None:
        """Store the final state and tell the controller, which ends the call for every worker.

        The controller is sent the state only if late workers cannot read it from the directory.
        `resumed` is the iteration at which this generation began.
        """
        directory, checksum = self._directory, None
        if directory is not None:
            write_last(self._replica, partial(directory.write_result, resumed=resumed))
        snapshot = self._replica.snapshot()
        if directory is not None and self._is_shared:
            checksum = directory.checksum_if_held(snapshot)
        rounds, generation, _ = snapshot.version
        commit = Commit(rounds=rounds, generation=generation, leader=self._slot)
        backoff = ExponentialBackoff(maximum=30.0)
        for tries_left in reversed(range(_COMMIT_TRIES)):
            try:
                if checksum is None:
                    self._on_controller.write(snapshot, commit)
                else:
                    self._on_controller.commit_in_directory(checksum, commit)
            except (OSError, CheckpointError) as error:
                if not tries_left:
                    raise CheckpointError(f"the result could not be stored: {error}") from None
                warn(f"could not store the result, and will try again: {error}")
                backoff.sleep()
            else:
                return

    def _load_result(self, view: View) -> bool:
        """Fetch the committed state if the replica lacks it. Return whether this worker led."""
        commit, version = view.last_commit, self._replica.version
        is_latest = commit is not None and view.call == self._call + 1
        if commit and is_latest and version and version[:2] == (commit.rounds, commit.generation):
            return commit.leader == self._slot
        snapshot, checksum, leader = self._on_controller.read(view.generation)
        if snapshot is None and self._directory is not None:
            snapshot = self._directory.read_result(view.generation, checksum)
        if snapshot is None or not self._options.is_over(snapshot.version):
            raise CheckpointError(f"the controller has lost the result of call {self._call}.")
        self._replica.load_snapshot(snapshot)
        return leader == self._slot

    def _leave(self) -> None:
        """Exit as the controller asked, once the state is on a remaining worker or checkpointed."""
        version = self._replica.version
        if version is not None:
            view = self._client.wait(
                lambda view: view.saver in (None, self._slot) or (view.saved or 0) >= version.rounds
            )
            if view.saver == self._slot and (view.saved or 0) < version.rounds:
                self._checkpointer.save(is_last=True)
        self._client.report_presence(left=True)
        self._client.wait(lambda _: True)
        # Not 0, so that a wrapper script does not go on as though the training were over.
        raise SystemExit(128 + signal.SIGTERM)


@cache
def _listener(env: WorkerEnvironment) -> Listener:
    return env.listen()
