"""`shoal.iterate`: fault-tolerant iterations of map, reduce and update."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from shoal.errors import InvalidArgument
from shoal.training import arguments
from shoal.training.context import TaskContext, fixed_threads, unwrapping
from shoal.training.elastic.driver import open_call
from shoal.training.map_reduce import (
    INLINE_BYTES,
    OPERATIONS,
    CustomMapReduce,
    ElementwiseMapReduce,
    MapReduce,
)
from shoal.training.partitions import PartitionCache
from shoal.training.replica import Replica, Snapshot, StateVersion, TrainingOptions
from shoal.training.state.packing import (
    ZERO_COPY_BYTES,
    BufferPool,
    Packed,
    decode_layout,
    flatten,
)
from shoal.training.worker_group import WorkerGroup

State = TypeVar("State")

_DONE, _PAUSE = 1, 2


@dataclass(frozen=True)
class Done(Generic[State]):
    """A wrapper for the final state. Return it from `update` to end `iterate` with `state`."""

    state: State


@dataclass(frozen=True)
class Result(Generic[State]):
    """What `iterate` returns: the final state, and the iterations run, resumed ones included.

    `is_leader` is true in exactly one worker.
    """

    state: State
    iterations: int
    is_leader: bool


def iterate(
    state: State,
    *,
    partitions: int,
    load: Callable[[int], Any],
    map: Callable[[State, Any], Any],
    reduce: str | Callable[[Any, Any], Any] = "sum",
    update: Callable[[State, Any], State | Done[State]],
    iterations: int | None = None,
    chunk_bytes: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: float = 60.0,
    threads: int = 1,
    seed: int = 0,
    round_timeout: float | None = None,
    rebalance: bool = True,
) -> Result[State]:
    """Repeat `state = update(state, reduce(map(state, load(p)) for each partition p))`.

    The result is bitwise identical for any number of workers, whichever of them die on the way,
    provided that the functions are deterministic. `map` and `update` may run more than once for an
    iteration, so all that they remember belongs in the state.

    Args:
        state: An array, or dicts, lists and tuples of arrays and scalars.
        partitions: Into how many parts the data is cut. The exact result depends on this number.
        load: Called once for each partition that a worker takes.
        map: Returns a value that is nested like a state. The state is read-only here.
        reduce: "sum", "min", "max", or an associative function of two whole values.
        update: Runs on the leader. Returns the next state, or `Done(final_state)`.
        iterations: At most this many iterations. None runs until `Done`.
        chunk_bytes: The size of the pieces in which a built-in reduction is pipelined.
        checkpoint: A directory to save to and resume from, also across jobs.
        checkpoint_every: Seconds between background checkpoints.
        threads: Threads of the math libraries inside the functions.
        seed: The seed of `current().rng`.
        round_timeout: Replace a worker that spends more seconds than this on one iteration.
        rebalance: Move partitions away from a worker that is steadily slower.
    """
    options = arguments.training_options(
        partitions=partitions,
        iterations=iterations,
        seed=seed,
        threads=threads,
        load=arguments.function("load", load),
        checkpoint=checkpoint,
        checkpoint_every=checkpoint_every,
        round_timeout=round_timeout,
        rebalance=rebalance,
        chunk_bytes=chunk_bytes,
        reduce=reduce if isinstance(reduce, str) else "a function",
    )
    functions = arguments.function("map", map), reduce, arguments.function("update", update)
    replica = _MapReduceUpdate(state, options, *functions)
    del state  # the replica lets go of it once it has a state of its own
    is_leader = unwrapping(replica.run)
    version, final = replica.snapshot()
    return Result(final.unpack(writable=True), version.rounds, is_leader)


class _MapReduceUpdate(Replica):
    """One worker's copy of an `iterate` computation. The leader broadcasts each new state."""

    def __init__(
        self,
        initial: Any,
        options: TrainingOptions,
        mapper: Callable[[Any, Any], Any],
        reducer: str | Callable[[Any, Any], Any],
        updater: Callable[[Any, Any], Any],
    ) -> None:
        super().__init__(options)
        self._initial_layout, self._initial_leaves = flatten(initial, "the state")
        self._seed = options.seed
        self._mapper, self._updater = mapper, updater
        self._pool = BufferPool()
        self._current: Snapshot | None = None
        self._reduction: MapReduce
        if callable(reducer):
            self._reduction = CustomMapReduce(reducer, self._reducer_context)
        elif isinstance(reducer, str) and reducer in OPERATIONS:
            self._reduction = ElementwiseMapReduce(reducer, options.chunk_bytes)
        else:
            raise InvalidArgument(
                f"reduce must be 'sum', 'min', 'max' or a function, not {reducer!r}."
            )

    def run(self) -> bool:
        """Iterate until this replica holds the final state. Return whether its worker leads."""
        with fixed_threads(self.options.threads), open_call(self.options, self) as call:
            step = partial(self._step, call.cache)
            while call.begin_step():
                call.attempt(step)
            return call.is_leader

    def starting_point(self, saved: Snapshot | None, generation: int) -> Snapshot:
        return saved or Snapshot(
            StateVersion(0, generation), self._pool.pack(self._initial_layout, self._initial_leaves)
        )

    def shapes(self) -> dict[str, str]:
        return self._initial_layout.descriptions

    def snapshot(self) -> Snapshot:
        assert self._current is not None
        return self._current

    def load_snapshot(self, snapshot: Snapshot) -> None:
        self._current, self.version = snapshot, snapshot.version
        self._initial_leaves.clear()
        self._reduction.clear_subtotals()

    def _step(self, cache: PartitionCache, group: WorkerGroup) -> bool:
        """Run one iteration, or raise with nothing changed. Return whether to pause."""
        version, state = self.snapshot()
        mesh, leader = group.mesh, group.leader

        def map_partition(partition: int) -> Any:
            context = TaskContext("map", self._seed, version.rounds, partition)
            # Unpacked anew each time, or a change to a dict would reach the next partition.
            return group.watchdog.call(
                context, self._mapper, state.unpack(writable=False), cache.get(partition)
            )

        total = self._reduction.run(group, map_partition)
        if total is not None:
            next_state, is_done = self._update(group, version.rounds, state, total)
            flags = _DONE * is_done | _PAUSE * group.wants_pause()
            # Kept before it is sent, so that a peer's death during the broadcast costs nothing.
            self.load_snapshot(
                Snapshot(StateVersion(version.rounds + 1, group.generation, is_done), next_state)
            )
            if mesh.size > 1:
                is_small = next_state.layout.nbytes <= INLINE_BYTES
                data = next_state.buffer.tobytes() if is_small else b""
                mesh.broadcast_message(
                    b"%c%b\0%b" % (flags, next_state.layout.encoded, data), leader
                )
                if not is_small:
                    mesh.broadcast(next_state.buffer, leader)
        else:
            message = mesh.broadcast_message(None, leader)
            flags, (layout, _, data) = message[0], message[1:].partition(b"\0")
            next_state = self._pool.take(decode_layout(layout))
            if data:
                next_state.buffer.data[:] = data
            else:
                mesh.broadcast(next_state.buffer, leader)
            is_done = bool(flags & _DONE)
            self.load_snapshot(
                Snapshot(StateVersion(version.rounds + 1, group.generation, is_done), next_state)
            )
        return bool(flags & _PAUSE)

    def _update(
        self, group: WorkerGroup, rounds: int, state: Packed, total: Packed
    ) -> tuple[Packed, bool]:
        """Call the user's `update`. Return the next state, and whether it was `Done`."""
        # A copy, so that `update` may change it in place and yet be run again.
        copy = self._pool.copy(state)
        operands = copy.unpack(writable=True), total.unpack(writable=True)
        context = TaskContext("update", self._seed, rounds, None)
        outcome = group.watchdog.call(context, self._updater, *operands)
        del operands
        is_done = isinstance(outcome, Done)
        if outcome is None and state.layout.leaves:
            raise InvalidArgument(
                "update returned None. It must return the next state, or shoal.Done(state)."
            )
        layout, leaves = flatten(
            outcome.state if is_done else outcome, "the state that update returned"
        )
        del outcome
        if layout is copy.layout and layout.nbytes > ZERO_COPY_BYTES and copy.overwrite(leaves):
            return copy, is_done
        return self._pool.pack(layout, leaves), is_done

    def _reducer_context(self) -> TaskContext:
        return TaskContext("the reducer", self._seed, self.rounds, None)
