"""The checkpoints and the result of a job's call: in its directory, on the controller, or both."""

from functools import partial

from shoal.backoff import ExponentialBackoff
from shoal.errors import CheckpointError
from shoal.records.membership import Commit, View
from shoal.training.checkpoint.async_checkpointer import write_last
from shoal.training.checkpoint.in_directory import DirectoryCheckpoints
from shoal.training.checkpoint.on_controller import ControllerCheckpoints
from shoal.training.controller_client import ControllerClient
from shoal.training.replica import Replica, Snapshot, StateSignature, TrainingOptions
from shoal.util.notices import warn

_COMMIT_TRIES = 20


class JobCheckpoints:
    """Saves, resumes and commits one call of a job, as one of its workers."""

    def __init__(
        self,
        client: ControllerClient,
        call: int,
        signature: StateSignature,
        options: TrainingOptions,
        replica: Replica,
    ) -> None:
        self.directory = (
            DirectoryCheckpoints(options.checkpoint, call, signature, options.keep_checkpoints)
            if options.checkpoint
            else None
        )
        self._slot, self._call = client.env.worker.slot, call
        self._options, self._replica = options, replica
        self._on_controller = ControllerCheckpoints(client, call, signature)
        self._is_shared = True  # every member so far has had the same directory

    def place_marker(self) -> str | None:
        return self.directory.place_marker() if self.directory else None

    def sees_marker(self, marker: str | None) -> bool:
        if self.directory is None or marker is None:
            return self.directory is None and marker is None
        return not marker or self.directory.has_marker(marker)

    def record_sharing(self, is_shared: bool, *, may_warn: bool) -> None:
        """Take note of whether all members' markers were seen, and remove this worker's."""
        if self.directory is not None:
            self.directory.remove_markers()
        if self._is_shared and not is_shared and may_warn:
            warn(
                "the workers do not share one checkpoint= directory, so this job also keeps its "
                "checkpoints on the controller. A later run can resume only on a node that has "
                "the file."
            )
        self._is_shared &= is_shared

    def resume(self, view: View) -> Snapshot:
        """Return the latest checkpoint or else the initial state, when no member has a state."""
        saved = None
        if self.directory is not None:
            saved = self.directory.read(view.generation, self._options.iterations)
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

    def save(self, snapshot: Snapshot) -> None:
        if self.directory is None:
            self._on_controller.write(snapshot)
            return
        self.directory.write(snapshot)
        if self._is_shared:
            self._on_controller.report_saved_in_directory(snapshot.version.rounds)
        else:
            self._on_controller.write(snapshot)

    def commit(self, resumed: int) -> None:
        """Store the final state and tell the controller, which ends the call for every worker.

        The controller is sent the state only if late workers cannot read it from the directory.
        `resumed` is the iteration at which this generation began.
        """
        directory, checksum = self.directory, None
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

    def take_result(self, view: View) -> bool:
        """Bring the replica to the committed state. Return whether this worker led the call."""
        is_leader = self._load_result(view) == self._slot
        if self.directory is not None and not self._is_shared:
            write_last(self._replica, self.directory.write)
        return is_leader

    def _load_result(self, view: View) -> int | None:
        commit, version = view.last_commit, self._replica.version
        is_latest = commit is not None and view.call == self._call + 1
        if commit and is_latest and version and version[:2] == (commit.rounds, commit.generation):
            return commit.leader
        snapshot, checksum, leader = self._on_controller.read(view.generation)
        if snapshot is None and self.directory is not None:
            snapshot = self.directory.read_result(view.generation, checksum)
        if snapshot is not None:
            self._replica.load_snapshot(snapshot)
        if snapshot is None or not self._replica.is_over():
            raise CheckpointError(f"the controller has lost the result of call {self._call}.")
        return leader
