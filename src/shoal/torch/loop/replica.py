"""One worker's copy of a run's state, as recovery and checkpoints see it."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from shoal.errors import Mismatch
from shoal.torch.state.digests import digest_of, digests_by_path
from shoal.torch.state.listing import SETTINGS
from shoal.torch.state.lock import StateLock
from shoal.torch.state.run_state import Capture, RunState
from shoal.torch.state.settings import Settings, warn_of_overrides
from shoal.torch.state.state_dict import pack
from shoal.training.replica import (
    DATA,
    Digests,
    NoSnapshot,
    Replica,
    Snapshot,
    StateVersion,
    TrainingOptions,
)
from shoal.training.worker_environment import worker_environment
from shoal.util.notices import warn

_MOST_NAMED = 4


class TorchReplica(Replica):
    """A state that each worker updates in place, from the same gradients.

    A snapshot is of the state between two steps. It can be taken until the step's first backward
    pass has ended. All workers compute every version alike, so its generation is always 0.
    """

    may_diverge = True

    def __init__(self, state: RunState, options: TrainingOptions) -> None:
        super().__init__(options)
        self.state = state
        # Under plain `python` and without a directory, nothing asks for a snapshot.
        self.is_durable = options.checkpoint is not None or worker_environment() is not None
        self.lock = self._make_lock()
        # The settings with which the training began, as JSON. A checkpoint may lack them.
        self.first_settings: str | None = json.dumps(state.settings())
        self.data: str | None = None  # a phrase for the batches
        self.is_exhausted: Callable[[], bool] = lambda: False
        self.sample: Callable[[], object] = lambda: None  # makes the next step's first batch
        self.carried: set[str] = set()  # entries in which an earlier loop left all workers alike
        self._boundary: Capture | None = None
        # Copies from when the loop was left: of the last finished step, and of the state then.
        self._kept: Snapshot | None = None
        self._final: Snapshot | None = None

    def is_over(self) -> bool:
        return super().is_over() or self.is_exhausted()

    def shapes(self) -> dict[str, str]:
        return ({DATA: self.data} if self.data else {}) | self.state.shapes()

    def starting_point(self, saved: Snapshot | None, generation: int) -> Snapshot:
        if saved is None:
            return self._pack(StateVersion(0, 0), self.state.capture())
        if saved.version.is_done and self.data:
            warn(
                f"this loop's checkpoint says that it ended by break, after {saved.version.rounds} "
                "steps, so it takes no more. To train again, give checkpoint= a new directory."
            )
        warn_of_overrides(*self._settings_against(saved.state.unpack(writable=False)))
        return saved

    def has_snapshot(self) -> bool:
        is_intact = self._boundary is None or self._boundary.is_intact()
        return is_intact and not self.lock.is_changing

    def snapshot(self) -> Snapshot:
        if (kept := self._kept) is not None:
            return kept
        with self.lock.reading():
            assert self.version is not None
            if self._final is not None and self._final.version == self.version:
                return self._final
            capture = self._boundary or self.state.capture()
            snapshot = self._pack(self.version, capture)
            if not capture.is_intact():
                raise NoSnapshot("the step had changed the state before its inner loop")
            return snapshot

    def load_snapshot(self, snapshot: Snapshot) -> None:
        state = snapshot.state.unpack(writable=True)
        if self.carried and not snapshot.version.rounds and worker_environment() is not None:
            self._require_same_start(state)
        with self.lock.changing():
            self.state.load(state)
            self.first_settings = state.get(SETTINGS)
            # A scheduler would warn that it is stepped before an optimizer that stepped elsewhere.
            for entry in self.state.optimizers if snapshot.version.rounds else ():
                vars(entry.optimizer)["_opt_called"] = True
            self._mark_boundary(snapshot.version._replace(generation=0))

    def finish_step(self, *, is_done: bool = False) -> None:
        """Count the current step as finished, and let snapshots be taken of its result."""
        with self.lock.changing():
            self._mark_boundary(StateVersion(self.rounds + 1, 0, is_done))

    def keep_as_final(self) -> None:
        """Copy the state as it is, to be the result if the loop turns out to have ended here."""
        if self.is_durable:
            self._final = self._pack(StateVersion(self.rounds + 1, 0, True), self.state.capture())

    @contextmanager
    def kept_if_left(self) -> Iterator[None]:
        """Copy the last finished step if a `break` or an exception ends the block.

        It may be saved only after the script has changed the state unseen, as through `.data`.
        """
        try:
            yield
        except BaseException:
            if self.is_durable and self.version is not None:
                with suppress(NoSnapshot):
                    self._kept = self.snapshot()
            raise

    def non_finite(self, snapshot: Snapshot) -> str | None:
        return self.state.non_finite(snapshot.state.unpack(writable=True))

    def discard(self) -> None:
        self.lock.flaw, self._kept = "the workers differ", None

    def digests(self) -> Digests:
        final = self._final
        state = final.state.unpack(writable=True) if final else self.state.capture().export()
        for name in SETTINGS, *(e.name for e in self.state.entries if not e.is_compared):
            state.pop(name, None)
        parts = {} if self.is_over() else {DATA: digest_of(self.sample())}
        parts |= digests_by_path(state)
        return Digests(digest_of(parts).encode(), parts)

    def explain(self, names: list[str]) -> str:
        if DATA in names:
            return (
                "in the next batch that their loaders make. Every worker must have the same data "
                "set: seed what splits or generates it, such as random_split, and let it draw from "
                "the global random generators, and not from one of its own."
            )
        firsts = {name.partition("]")[0]: name for name in reversed(names)}
        shown = ", ".join(f"state{name}" for name in [*reversed(firsts.values())][:_MOST_NAMED])
        return (
            f"in {shown}. Outside the inner loop every worker must do the same to its state. Look "
            "for a local loss, a clock, a change that only the leader makes, or something that the "
            "state does not list, such as a scheduler or a random generator."
        )

    def _require_same_start(self, theirs: dict[str, Any]) -> None:
        """Refuse to cover up, with the first worker's state, what parted them between two loops."""
        ours, found = (
            digests_by_path({name: state.get(name) for name in sorted(self.carried)})
            for state in (self.state.capture().export(), theirs)
        )
        if names := [name for name in ours | found if ours.get(name) != found.get(name)]:
            raise Mismatch(f"the workers differ between two loops, {self.explain(names)}")

    def _make_lock(self) -> StateLock:
        return StateLock(defers_signals=self.options.checkpoint is not None)

    def _settings_against(self, saved: dict[str, Any]) -> tuple[Settings, Settings, Settings]:
        """Return the script's settings, and a checkpoint's first and latest."""
        first = json.loads(saved.get(SETTINGS) or "{}")
        return self.state.settings(), first, self.state.settings(saved)

    def _mark_boundary(self, version: StateVersion) -> None:
        self.version, self._kept = version, None
        self._boundary = self.state.capture() if self.is_durable else None

    def _pack(self, version: StateVersion, capture: Capture) -> Snapshot:
        state = capture.export() | {SETTINGS: self.first_settings}
        return Snapshot(version, pack(state, "the training state"))
