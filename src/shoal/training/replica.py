"""A computation of which every worker holds a whole copy, as recovery and saving see it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from msgspec import Struct, field

from shoal.training.partitions import PartitionCache
from shoal.training.state.packing import Packed, difference
from shoal.training.worker_group import WorkerGroup


class StateVersion(NamedTuple):
    """Identifies a state, and orders states by how far on they are."""

    rounds: int
    generation: int  # in which it was computed
    is_done: bool = False  # the user's function said so


class Snapshot(NamedTuple):
    stamp: StateVersion
    state: Packed


# Field names are spelt out so that renaming an attribute cannot change the checkpoint format.
class StateSignature(Struct, frozen=True):
    """What must be equal for two processes, or a process and a save, to be doing the same thing."""

    partitions: int = field(name="partitions")
    seed: int = field(name="seed")
    shapes: dict[str, str] = field(name="shapes")  # of the initial state

    def contrast(self, other: "StateSignature") -> tuple[str, str]:
        """One way in which two identities differ, put in words for each."""
        if self.partitions != other.partitions:
            return f"partitions={self.partitions}", f"partitions={other.partitions}"
        if self.seed != other.seed:
            return f"seed={self.seed}", f"seed={other.seed}"
        path, ours, theirs = difference(self.shapes, other.shapes)
        return f"{ours} as its initial state{path}", theirs


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """The settings that every kind of replica takes."""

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

    def is_over(self, stamp: StateVersion) -> bool:
        return stamp.is_done or (self.iterations is not None and stamp.rounds >= self.iterations)


class Replica(Protocol):
    @property
    def stamp(self) -> StateVersion | None:
        """None until it has adopted a state."""

    def initial_state(self) -> Packed: ...

    def shapes(self) -> dict[str, str]:
        """The descriptions in the initial state's layout."""

    def snapshot(self) -> Snapshot:
        """The last finished round, which will never change. Any thread may ask."""

    def adopt(self, snapshot: Snapshot) -> None: ...

    def step(self, team: WorkerGroup, shelf: PartitionCache) -> bool:
        """Finish one round, or raise with nothing changed. True if the leader wants a pause."""
