"""Checkpoints in the user's `checkpoint=` directory, which may be on a network file system."""

import secrets
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from shoal.errors import CheckpointError
from shoal.training.checkpoint.drafts import Drafts
from shoal.training.checkpoint.file_format import (
    Summary,
    checksum_of,
    read_checkpoint,
    read_summary,
    require_match,
    write_checkpoint,
)
from shoal.training.checkpoint.kept import KeptCheckpoints
from shoal.training.replica import Snapshot, StateSignature
from shoal.util.durability import sync
from shoal.util.notices import warn

# Seconds for which a file that another node wrote may stay unseen here.
_VISIBILITY_TIMEOUT = 3.0

_used_by_this_process: set[Path] = set()


class DirectoryCheckpoints:
    """Reads and writes the checkpoint of one `iterate` or `train` call in a directory.

    The directory holds one file for each of the script's calls that uses it, and copies of the
    `keep - 1` before it.
    """

    def __init__(self, root: Path, call: int, signature: StateSignature, keep: int = 1) -> None:
        self._root = root
        self._call = call
        self._signature = signature
        self._path = root / f"call-{call}.safetensors"
        self._kept = KeptCheckpoints(self._path, keep - 1)
        self._drafts = Drafts(self._path, self._kept)
        self._most_seen = 0  # iterations that the file is known to have had
        self._markers: list[Path] = []
        self._is_first_use = root not in _used_by_this_process
        _require_usable(root)
        _used_by_this_process.add(root)

    def read(self, generation: int, iterations: int | None) -> Snapshot | None:
        """Return this call's checkpoint, or None. Refuse one that is past `iterations`."""
        advice = self._kept.advice()
        snapshot = read_checkpoint(
            self._path, str(self._path), self._call, self._signature, generation, advice
        )
        if snapshot is None and advice:
            raise CheckpointError(
                f"{self._path} is missing, but an earlier checkpoint is kept. {advice} To start "
                f"afresh, remove {self._path.stem}.step-* too."
            )
        if snapshot is None:
            # A call of zero iterations saves nothing, so later calls' checkpoints are expected.
            if iterations != 0:
                self._check_fresh_start()
            return None
        if iterations is not None and snapshot.version.rounds > iterations:
            raise CheckpointError(
                f"{self._path} already has {snapshot.version.rounds} iterations, more than the "
                f"{iterations} asked for. Ask for more, or give checkpoint= a new directory."
            )
        self._most_seen = snapshot.version.rounds
        return snapshot

    def read_result(self, generation: int, checksum: str | None) -> Snapshot:
        """Return the result that the call's leader left here, which has `checksum` if known."""
        deadline = time.monotonic() + _VISIBILITY_TIMEOUT
        while True:
            is_last_try = time.monotonic() >= deadline
            snapshot = read_checkpoint(
                self._path, str(self._path), self._call, self._signature, generation
            )
            if snapshot and checksum in (None, checksum_of(self._call, self._signature, snapshot)):
                return snapshot
            if is_last_try:
                fate = "is gone" if snapshot is None else "was replaced by another run's"
                raise CheckpointError(
                    f"this worker needs the result of call {self._call}, but {self._path} {fate}. "
                    "Give checkpoint= a directory that all nodes share, and that nothing else "
                    "changes while the job runs."
                )
            time.sleep(_VISIBILITY_TIMEOUT / 6)
            with suppress(OSError):  # listing it makes an NFS client drop what it has cached
                list(self._root.iterdir())

    def write(self, snapshot: Snapshot) -> None:
        """Replace the checkpoint atomically, unless it already has as many iterations.

        A worker that was declared lost but still runs therefore cannot undo later iterations.
        """
        rounds = snapshot.version.rounds
        self._drafts.replace(
            rounds,
            lambda file: write_checkpoint(file, self._call, self._signature, snapshot),
            lambda: (summary := self._summary()) is None or summary.rounds < rounds,
        )
        self._most_seen = max(self._most_seen, rounds)

    def write_result(self, snapshot: Snapshot, resumed: int) -> None:
        """Write the final state of a run that began at iteration `resumed`.

        Raises if another run's checkpoint has as many iterations, and so stays in its place.
        """
        self.write(snapshot)
        if snapshot.version.rounds in (resumed, self._drafts.written):
            return
        summary = self._summary()
        if summary and summary.checksum != checksum_of(self._call, self._signature, snapshot):
            raise CheckpointError(
                f"another run has put its own state in {self._path}. Give each run its own "
                "checkpoint= directory."
            )

    def checksum_if_held(self, snapshot: Snapshot) -> str | None:
        """Return the checkpoint's checksum if it is of exactly this snapshot, or else None."""
        checksum, summary = checksum_of(self._call, self._signature, snapshot), self._summary()
        return checksum if summary and summary.checksum == checksum else None

    def register_writer(self, job: str, slot: int, *, will_write: bool) -> None:
        """Record that worker `slot` of an independent job uses this checkpoint.

        Raises if another worker of the job already writes it: each trains its own state, and must
        not resume from another's.
        """
        path = self._root / f".call-{self._call}.owner-{job}"
        if will_write:
            with suppress(FileExistsError), path.open("x") as file:
                file.write(str(slot))
            for earlier in set(self._root.glob(f".call-{self._call}.owner*")) - {path}:
                with suppress(OSError):
                    earlier.unlink()
        elif not path.exists():
            return
        deadline = time.monotonic() + _VISIBILITY_TIMEOUT
        while not (owner := path.read_text()) and time.monotonic() < deadline:
            time.sleep(0.02)
        if not owner:  # its maker died before it could write
            path.write_text(str(slot))
        elif owner != str(slot):
            raise CheckpointError(
                f"workers {owner} and {slot} of this independent job both save to "
                f"{self._root}. Give each its own checkpoint= directory, named by SHOAL_WORKER."
            )

    def place_marker(self) -> str:
        """Create an empty file by which a peer can tell that it shares the directory.

        Return its name, or an empty string if it cannot be made.
        """
        marker = self._root / f".marker-{secrets.token_hex(8)}"
        try:
            marker.open("xb").close()
        except OSError:
            return ""
        self._markers.append(marker)
        return marker.name

    def has_marker(self, name: str) -> bool:
        try:
            return (self._root / name).exists()
        except OSError:
            return False

    def remove_markers(self) -> None:
        while self._markers:
            with suppress(OSError):
                self._markers.pop().unlink()

    def _check_fresh_start(self) -> None:
        """Refuse to start beside another call's checkpoint, or say so if that may be intended."""
        other = min(self._root.glob("call-*.safetensors"), default=None)
        if other and self._is_first_use:
            _used_by_this_process.discard(self._root)  # so that a second try is refused too
            raise CheckpointError(
                f"{other} is from another call of run.steps, train or iterate than this one, "
                f"number {self._call}. Make the calls in the same order, or use a new directory."
            )
        if other:
            warn(
                f"call {self._call} of run.steps, train or iterate has no checkpoint in "
                f"{self._root}, and starts from iteration 0. {other.name} is another call's."
            )

    def _summary(self) -> Summary | None:
        """Return a summary of the checkpoint on disk, and refuse one that another run put there."""
        most_seen = self._most_seen
        if summary := read_summary(self._path):
            require_match(summary, str(self._path), self._call, self._signature)
            if summary.rounds < most_seen:
                raise CheckpointError(
                    f"{self._path} went back from {most_seen} iterations to {summary.rounds}, so "
                    "another run is using it. Give each run its own checkpoint= directory."
                )
        return summary


def _require_usable(root: Path) -> None:
    """Create the directory, and refuse one that lacks an operation that writing needs."""
    first, second = (root / f".probe-{secrets.token_hex(8)}" for _ in range(2))
    action = "create a file"
    try:
        with ExitStack() as cleanup:
            root.mkdir(parents=True, exist_ok=True)
            for probe in (first, second):
                probe.open("xb").close()
                cleanup.callback(probe.unlink, missing_ok=True)
            action = "list or flush its files"
            list(root.iterdir())
            sync(first)
            action = "rename a file over another"
            first.replace(second)
            action = "flush it or delete a file"
            sync(root)
    except OSError as error:
        raise CheckpointError(
            f"cannot keep checkpoints in {root}: {error.strerror}, on trying to {action}. "
            "Give checkpoint= another directory."
        ) from None
