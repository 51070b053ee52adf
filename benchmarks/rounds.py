"""Time one iteration of `shoal.iterate` beside its peers: `python -m benchmarks.rounds`.

The same two functions run on two workers in three ways: as `iterate`, as two Ray actors, and as a
broadcast and a reduce written by hand with mpi4py. These take turns of many iterations each, and
must end bitwise identical. A compute-bound `iterate` is also timed on two workers against one.
"""

import argparse
import hashlib
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import numpy as np

from benchmarks.support import loopback
from benchmarks.support.figures import print_figure, print_ratio

ITERATIONS = {100: 500, 1_000_000: 100}  # by floats in the state
TARGETS = {"Ray actors": {100: 0.05, 1_000_000: 0.25}, "mpi4py": {}}
WARM_UP = 20


def load(partition: int, floats: int) -> np.ndarray:
    return np.random.default_rng(partition).random(floats, np.float32) / 1000


def gradient(state: np.ndarray, data: np.ndarray) -> np.ndarray:
    return state * data


class Updater:
    """The update function of the training loop, which also records when each iteration ends."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def __call__(self, state: np.ndarray, total: np.ndarray) -> np.ndarray:
        self.ends.append(perf_counter())
        state -= total
        return state

    def outcome(self, state: np.ndarray) -> tuple[float, str]:
        """Return the median seconds per iteration after warm-up, and the state's digest."""
        return float(np.median(np.diff(self.ends[WARM_UP:]))), hashlib.sha256(state).hexdigest()


def with_shoal(floats: int) -> tuple[float, str] | None:
    import shoal

    update = Updater()
    result = shoal.iterate(
        np.ones(floats, np.float32),
        partitions=2,
        load=lambda partition: load(partition, floats),
        map=gradient,
        update=update,
        iterations=ITERATIONS[floats],
    )
    return update.outcome(result.state) if result.is_leader else None


def with_mpi(floats: int) -> tuple[float, str] | None:
    from mpi4py import MPI

    comm, update = MPI.COMM_WORLD, Updater()
    state, total = np.ones(floats, np.float32), np.empty(floats, np.float32)
    data = load(comm.rank, floats)
    for _ in range(ITERATIONS[floats]):
        comm.Bcast(state)
        comm.Reduce(gradient(state, data), total)
        if comm.rank == 0:
            state = update(state, total)
    return update.outcome(state) if comm.rank == 0 else None


def with_ray(floats: int) -> tuple[float, str]:
    import ray

    @ray.remote(num_cpus=1)
    class Worker:
        """A Ray actor that holds one partition of the data."""

        def __init__(self, data):
            self.data = data

        def map(self, state):
            return state * self.data

    workers = [Worker.remote(load(partition, floats)) for partition in range(2)]
    state, update = np.ones(floats, np.float32), Updater()
    for _ in range(ITERATIONS[floats]):
        # A large state is stored once for both actors. A small one is quicker inside the call.
        shared = ray.put(state) if floats > 10_000 else state
        left, right = ray.get([worker.map.remote(shared) for worker in workers])
        state = update(state, left + right)
    for worker in workers:
        ray.kill(worker)
    return update.outcome(state)


def compute_bound(_: int) -> tuple[float, str] | None:
    import shoal

    update = Updater()
    result = shoal.iterate(
        np.eye(256, dtype=np.float32),
        partitions=8,
        load=lambda partition: load(partition, 256 * 2048).reshape(2048, 256),
        map=lambda weights, rows: rows.T @ np.tanh(rows @ weights) / 2048,
        update=update,
        iterations=WARM_UP + 30,
    )
    return update.outcome(result.state) if result.is_leader else None


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    if options.worker:
        if outcome := globals()[options.worker[0]](int(options.worker[1])):
            print(json.dumps(outcome))
        return
    loopback.enter()
    _compare_with_one_worker(options.turns)
    _compare_with_peers(options.turns)


def _compare_with_peers(turns: int) -> None:
    import ray

    # Else the peers would fault in their large temporaries' pages anew in every iteration.
    os.environ.update(MALLOC_MMAP_THRESHOLD_=str(32 << 20), MALLOC_TRIM_THRESHOLD_=str(256 << 20))
    np.empty(31 << 20, np.uint8)  # which does the same for this process
    ray.init("local", num_cpus=2, include_dashboard=False, logging_level="ERROR")
    for floats in ITERATIONS:
        sides = {
            "shoal": lambda n=floats: _launch(_shoal_run(2), with_shoal, n),
            "mpi4py": lambda n=floats: _launch(loopback.mpiexec(2), with_mpi, n),
            "Ray actors": lambda n=floats: with_ray(n),
        }
        seconds = _take_turns(sides, turns)
        for side, trials in seconds.items():
            print_figure(
                f"an iteration of {floats:,} floats, µs: {side}", [1e6 * s for s in trials]
            )
        for peer, targets in TARGETS.items():
            name = f"an iteration of {floats:,} floats: shoal / {peer}"
            print_ratio(name, seconds["shoal"], seconds[peer], below=targets.get(floats))
    ray.shutdown()


def _compare_with_one_worker(turns: int) -> None:
    sides = {n: lambda n=n: _launch(_shoal_run(n), compute_bound, 0) for n in (1, 2)}
    sides["twice"] = _two_jobs_at_once
    seconds = _take_turns(sides, turns)
    print_figure("a compute-bound iteration on 1 worker, ms", [1e3 * statistics.median(seconds[1])])
    print_ratio("its speed-up on 2 workers", seconds[1], seconds[2], above=1.85)
    ceiling = [2 * alone for alone in seconds[1]], seconds["twice"]
    print_ratio("  what this machine gives two jobs that never talk", *ceiling)


def _two_jobs_at_once() -> tuple[float, str]:
    with ThreadPoolExecutor() as threads:
        return max(threads.map(lambda _: _launch(_shoal_run(1), compute_bound, 0), range(2)))


def _take_turns(sides: dict, turns: int) -> dict:
    outcomes = [{side: run() for side, run in sides.items()} for _ in range(turns)]
    if len({digest for turn in outcomes for _, digest in turn.values()}) != 1:
        sys.exit(f"the sides ended with different results: {outcomes}")
    return {side: [turn[side][0] for turn in outcomes] for side in sides}


def _shoal_run(workers: int) -> list[str]:
    return [sys.executable, "-m", "shoal", "run", "-n", f"{workers}:{workers}", "--"]


def _launch(launcher: list[str], function, floats: int) -> tuple[float, str]:
    worker = [sys.executable, "-m", "benchmarks.rounds", "--worker", function.__name__, str(floats)]
    output = subprocess.check_output([*launcher, *worker], text=True)
    return json.loads(output[output.rindex("[") :])


if __name__ == "__main__":
    main(sys.argv[1:])
