"""Replaces a checkpoint file atomically and never with an older one, without a lock.

A lock is missing on many shared file systems, and a frozen process would keep it. Instead:

1. Each writer fills a draft, a file with a name of its own.
2. It deletes every other draft of that checkpoint.
3. It checks that the checkpoint still has fewer iterations than its draft.
4. It renames the draft over the checkpoint.

A writer that stalls after 3 finds its draft deleted by any that overtook it, so its rename fails.
"""

import errno
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from shoal.errors import CheckpointError
from shoal.training.checkpoint.kept import KeptCheckpoints
from shoal.util.durability import sync

_TRIES = 6
# Seconds that another's draft may stand still before it is deleted. It doubles with each try, so
# that two writers on a slow disk do not delete each other's drafts in turn.
_PATIENCE = 1.0
_POLL_INTERVAL = 0.02


class Drafts:
    """One process's means of replacing the checkpoint at `path`."""

    def __init__(self, path: Path, kept: KeptCheckpoints) -> None:
        self.written = 0  # the iterations of the last draft that became the checkpoint
        self._path, self._kept = path, kept
        self._prefix = f".{path.stem}.draft-"
        self._writer = secrets.token_hex(8)
        self._writing = threading.RLock()  # a signal handler may interrupt a write with another

    def replace(
        self, rounds: int, fill: Callable[[BinaryIO], None], is_needed: Callable[[], bool]
    ) -> None:
        """Replace the checkpoint with one of `rounds` iterations, which `fill` writes.

        `is_needed` returns whether the checkpoint on disk has fewer.
        """
        with self._writing:
            for attempt in range(_TRIES):
                if not is_needed() or self._try(rounds, fill, is_needed, _PATIENCE * 2**attempt):
                    return
        raise CheckpointError(
            f"the draft of {self._path} was lost {_TRIES} times. Another run may be writing there"
        )

    def _try(
        self,
        rounds: int,
        fill: Callable[[BinaryIO], None],
        is_needed: Callable[[], bool],
        patience: float,
    ) -> bool:
        """Make one attempt, and return False if the draft was deleted on the way."""
        # Names sort in order of precedence: the most iterations, and then the earliest start.
        name = f"{self._prefix}{2**64 - 1 - rounds:016x}-{time.time_ns():016x}"
        draft = self._path.with_name(f"{name}-{self._writer}")
        try:
            with draft.open("xb") as file:
                self._wait_for_turn(draft, patience)
                if not is_needed():
                    return True
                self._delete_others(draft)  # a dead writer's may be what fills the disk
                fill(file)
            sync(draft)
            # The copy is named as a draft: others wait while it grows, and delete it if it is left.
            self._kept.add(self._path.with_name(f"{name}-copy-{self._writer}"))
            self._delete_others(draft)
            if is_needed():
                draft.replace(self._path)
                self.written = rounds
                sync(self._path.parent)
                self._kept.prune(rounds)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE) or not draft.parent.is_dir():
                raise
            return False
        finally:
            with suppress(OSError):
                draft.unlink()
        return True

    def _wait_for_turn(self, draft: Path, patience: float) -> None:
        """Wait until the drafts that precede this one are gone, or stand still for `patience`.

        This only saves work, since all of a job's workers write when it is stopped.
        """
        seen: dict[Path, int | None] = {}
        deadline = 0.0
        while sizes := {
            other: _size_of(other)
            for other in self._others(draft)
            if other < draft and not other.name.endswith(self._writer)
        }:
            if sizes != seen:
                seen, deadline = sizes, time.monotonic() + patience
            elif time.monotonic() >= deadline:
                return
            time.sleep(_POLL_INTERVAL)

    def _delete_others(self, draft: Path) -> None:
        draft.stat()  # a writer that has been overtaken must not disturb the rest
        for other in self._others(draft):
            other.unlink(missing_ok=True)

    def _others(self, draft: Path) -> list[Path]:
        # Not `glob`, which takes a directory that it cannot list for an empty one.
        files = self._path.parent.iterdir()
        return [file for file in files if file.name.startswith(self._prefix) and file != draft]


def _size_of(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except OSError:
        return None
