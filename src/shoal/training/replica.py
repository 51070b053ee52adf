"""The interface of a worker's copy of the training state, as recovery and checkpoints use it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct, field

from shoal.errors import CheckpointError
from shoal.training.state.packing import Packed, difference

# The key, among a signature's shapes, of a phrase for the data. It is stored in checkpoints.
DATA = "data"


class NoSnapshot(CheckpointError):
    """The state is not that of a finished step, so it must not be saved."""


class StateVersion(NamedTuple):
    """The version of a training state. Versions sort by progress, the newest last."""

    rounds: int  # iterations finished
    generation: int  # in which it was computed
    is_done: bool = False  # the user's function ended the training


class Snapshot(NamedTuple):
    """A training state in one flat buffer, with its version."""

    version: StateVersion
    state: Packed


# Field names are spelt out so that renaming an attribute cannot change the checkpoint format.
class StateSignature(Struct, frozen=True):
    """What must match for two workers, or a worker and a checkpoint, to share a training state."""

    partitions: int = field(name="partitions")
    seed: int = field(name="seed")
    shapes: dict[str, str] = field(name="shapes")  # of the initial state

    def describe_difference(self, other: "StateSignature") -> tuple[str, str]:
        """Return the first difference between two signatures, as a phrase for each."""
        if self.partitions != other.partitions:
            return f"partitions={self.partitions}", f"partitions={other.partitions}"
        if self.seed != other.seed:
            return f"seed={self.seed}", f"seed={other.seed}"
        path, ours, theirs = difference(self.shapes, other.shapes)
        return ours if path == DATA else f"{ours} as its initial state{path}", theirs


class Digests(NamedTuple):
    """Hashes of a state: one of the whole, and one of each part by its name."""

    total: bytes
    parts: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """The validated arguments that `iterate`, `train` and `Run` have in common."""

    partitions: int
    iterations: int | None
    seed: int
    threads: int
    load: Callable[[int], Any] | None  # None if partitions have no data of their own
    checkpoint: Path | None
    checkpoint_every: float
    chunk_bytes: int | None
    reduce: str = "sum"
    round_timeout: float | None = None
    rebalance: bool = True
    keep_checkpoints: int = 1
    shows_bar: bool = True

    def settings(self) -> dict[str, bool | int | str | None]:
        """Return the arguments, besides the signature, in which all workers must agree."""
        names = "iterations", "threads", "chunk_bytes", "reduce", "rebalance"
        return {name: getattr(self, name) for name in names}

    def is_over(self, version: StateVersion) -> bool:
        return version.is_done or (
            self.iterations is not None and version.rounds >= self.iterations
        )


class Replica(ABC):
    """One worker's full copy of a computation. `iterate` and `Run` each implement it."""

    version: StateVersion | None = None  # None until a snapshot has been loaded
    # Whether each worker updates its own copy, so that a fault in the script can part them.
    may_diverge = False

    def __init__(self, options: TrainingOptions) -> None:
        self.options = options

    @property
    def rounds(self) -> int:
        assert self.version is not None
        return self.version.rounds

    def is_over(self) -> bool:
        assert self.version is not None
        return self.options.is_over(self.version)

    @abstractmethod
    def starting_point(self, saved: Snapshot | None, generation: int) -> Snapshot:
        """Return the snapshot from which the call begins, given its checkpoint if it has one."""

    @abstractmethod
    def shapes(self) -> dict[str, str]:
        """Return a description of each part of the initial state, by its path."""

    @abstractmethod
    def snapshot(self) -> Snapshot:
        """Return an immutable state as of the last finished iteration, or raise `NoSnapshot`.

        This is safe from any thread.
        """

    @abstractmethod
    def load_snapshot(self, snapshot: Snapshot) -> None: ...

    def has_snapshot(self) -> bool:
        """Return whether the training thread can take a snapshot now."""
        return True

    def non_finite(self, snapshot: Snapshot) -> str | None:
        """Return the name of a part of the snapshot that must be finite and is not, if any."""
        return None

    def discard(self) -> None:  # noqa: B027
        """Take no more snapshots, since the workers were found to differ."""

    def digests(self) -> Digests:
        """Return the hashes that workers compare, if the replica `may_diverge`."""
        raise NotImplementedError

    def explain(self, names: list[str]) -> str:
        """Return the end of an error message about workers that differ in these parts."""
        raise NotImplementedError
