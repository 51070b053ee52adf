"""Checkpoints in the user's `checkpoint=` directory."""

import fcntl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shoal.errors import CheckpointError
from shoal.training.checkpoint.file_format import (
    read_checkpoint,
    saved_iterations,
    write_checkpoint,
)
from shoal.training.replica import Snapshot, StateSignature
from shoal.util.durability import sync

_used_by_this_process: set[Path] = set()
# The file lock keeps out only other processes. A signal handler may enter this one again.
_writing = threading.RLock()


class DirectoryCheckpoints:
    """Reads and writes the checkpoint of one `iterate` or `train` call in a directory.

    The directory holds one file for each of the script's calls that uses it.
    """

    def __init__(self, root: Path, call: int, signature: StateSignature) -> None:
        self._root = root
        self._call = call
        self._signature = signature
        self._path = root / f"call-{call}.safetensors"
        self._is_first_use = root not in _used_by_this_process
        try:
            root.mkdir(parents=True, exist_ok=True)
            (root / ".lock").touch()
        except OSError as error:
            raise CheckpointError(
                f"cannot keep checkpoints in {root}: {error.strerror}. "
                "Give checkpoint= another directory."
            ) from None
        _used_by_this_process.add(root)

    def read(self, generation: int, iterations: int | None) -> Snapshot | None:
        """Return this call's checkpoint, or None. Refuse one that is past `iterations`."""
        if not self._path.exists():
            other = min(self._root.glob("call-*.safetensors"), default=None)
            # A call of zero iterations saves nothing, so later calls' checkpoints are expected.
            if other and self._is_first_use and iterations != 0:
                raise CheckpointError(
                    f"{other} is from another call of iterate or train than this one, number "
                    f"{self._call}. Make the calls in the same order, or use a new directory."
                )
            return None
        snapshot = read_checkpoint(
            self._path, str(self._path), self._call, self._signature, generation
        )
        if iterations is not None and snapshot.version.rounds > iterations:
            raise CheckpointError(
                f"{self._path} already has {snapshot.version.rounds} iterations, more than the "
                f"{iterations} asked for. Ask for more, or give checkpoint= a new directory."
            )
        return snapshot

    def register_writer(self, job: str, slot: int, *, will_write: bool) -> None:
        """Record that worker `slot` of an independent job uses this checkpoint.

        Raises if another worker of the job already writes it: each trains its own state, and must
        not resume from another's.
        """
        path = self._root / f".call-{self._call}.owner"
        with self._locked():
            owner_job, _, owner = (path.read_text() if path.exists() else "").partition(" ")
            if owner_job == job and owner != str(slot):
                raise CheckpointError(
                    f"workers {owner} and {slot} of this independent job both save to "
                    f"{self._root}. Give each its own checkpoint= directory, named by SHOAL_WORKER."
                )
            if will_write:
                path.write_text(f"{job} {slot}")

    def write(self, snapshot: Snapshot) -> None:
        """Replace the checkpoint atomically, unless it already has as many iterations.

        A worker that was declared lost but still runs therefore cannot undo later iterations.
        """
        with self._locked():
            if saved_iterations(self._path) < snapshot.version.rounds:
                draft = self._root / ".draft"
                try:
                    write_checkpoint(draft, self._call, self._signature, snapshot)
                    sync(draft)
                    draft.replace(self._path)
                finally:
                    draft.unlink(missing_ok=True)
                sync(self._root)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with _writing, (self._root / ".lock").open("w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            yield
