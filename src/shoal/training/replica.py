"""The interface of a worker's copy of the training state, as recovery and checkpoints use it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from msgspec import Struct, field

from shoal.training.partitions import PartitionCache
from shoal.training.state.packing import Packed, difference
from shoal.training.worker_group import WorkerGroup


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
        return f"{ours} as its initial state{path}", theirs


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """The validated arguments that `iterate` and `train` have in common."""

    partitions: int
    iterations: int | None
    seed: int
    threads: int
    load: Callable[[int], Any]
    checkpoint: Path | None
    checkpoint_every: float
    chunk_bytes: int | None
    reduce: str = "sum"
    round_timeout: float | None = None
    rebalance: bool = True

    def is_over(self, version: StateVersion) -> bool:
        return version.is_done or (
            self.iterations is not None and version.rounds >= self.iterations
        )


class Replica(Protocol):
    """One worker's full copy of a computation. `iterate` and `train` each implement it."""

    @property
    def version(self) -> StateVersion | None:
        """The version of the current state, or None until a snapshot has been loaded."""

    def starting_point(self, saved: Snapshot | None, generation: int) -> Snapshot:
        """Return the snapshot from which the call begins, given its checkpoint if it has one."""

    def shapes(self) -> dict[str, str]:
        """Return a description of each part of the initial state, by its path."""

    def snapshot(self) -> Snapshot:
        """Return an immutable state as of the last finished iteration. Safe from any thread."""

    def load_snapshot(self, snapshot: Snapshot) -> None: ...

    def step(self, group: WorkerGroup, cache: PartitionCache) -> bool:
        """Run one iteration, or raise with nothing changed. Return whether to pause.

        The leader asks for a pause so that the workers can regroup or rebalance.
        """
