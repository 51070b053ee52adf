"""Numbers the `iterate` and `train` calls of a process that runs alone.

A call's number names its checkpoint. A call that repeats an unfinished one gets that one's number,
so it resumes the checkpoint, and later calls have the numbers that a new process would give them.
"""

import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from shoal.errors import CheckpointError
from shoal.training.replica import StateSignature, TrainingOptions
from shoal.util.notices import warn


@dataclass
class _Call:
    """One call, with what tells a repetition of it from other calls."""

    number: int
    arguments: tuple[int, int | None]  # a hash of its signature, and its iterations
    stack: list[tuple[str, int]]  # the files and lines from which it was made
    has_failed: bool = False


class CallHistory:
    """The calls that one process has made, by their `checkpoint=` directory."""

    def __init__(self) -> None:
        self._next = 0
        self._calls: dict[Path, list[_Call]] = {}
        self._failed_without_directory: _Call | None = None
        self._lock = threading.Lock()

    @contextmanager
    def numbered(self, options: TrainingOptions, signature: StateSignature) -> Iterator[int]:
        """Yield the number of the call that the block makes. An exception leaves it unfinished."""
        directory = options.checkpoint and options.checkpoint.resolve()
        digest = hash((signature.partitions, signature.seed, frozenset(signature.shapes.items())))
        stack = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
        with self._lock:
            new = _Call(self._next, (digest, options.iterations), stack)
            call = self._repeated_by(new, directory) or new
            if call is new:
                self._next += 1
                if directory:
                    self._calls.setdefault(directory, []).append(call)
            elif directory and call.has_failed:
                # Calls without a directory that a retry made again must not count twice.
                self._next = 1 + max(calls[-1].number for calls in self._calls.values())
            call.has_failed, self._failed_without_directory = False, None
        try:
            if directory and call is not new:
                warn(
                    f"a call of run.steps, train or iterate that saves to {directory} did not "
                    f"finish, so this one repeats call {call.number}, from its checkpoint if it "
                    "has one."
                )
            yield call.number
        except BaseException:
            if directory:
                call.has_failed = True
            else:
                self._failed_without_directory = call
            raise

    def _repeated_by(self, new: _Call, directory: Path | None) -> _Call | None:
        """Return the earlier call that `new` repeats, if any.

        While a directory has an unfinished call, the next one repeats it, or else one before it: a
        retry may begin at the first of several stages.
        """
        if directory is None:
            last = self._failed_without_directory
            return last if last and last.arguments == new.arguments else None
        calls = self._calls.get(directory, [])
        failed = [call for call in calls if call.has_failed]
        if not failed:
            return None
        alike = [call for call in calls if call.arguments == new.arguments] or failed
        if len(alike) > 1:
            alike = [call for call in alike if call.stack == new.stack]
        if len(alike) != 1:
            raise CheckpointError(
                f"call {failed[0].number} of run.steps, train or iterate did not finish, and this "
                f"one could repeat it or another that saved to {directory}. Run the script in a "
                "new process, which resumes them all, or give each call its own checkpoint= "
                "directory."
            )
        return alike[0]
