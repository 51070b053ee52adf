"""Time how soon preemption frees a training job's resources: `python -m benchmarks.preemption`.

The grace is 20 s and all else is default. The borrower is an elastic job (`-n 2:4`) with iterations
of 0.1 s. The first job of the queue that owns the resources shrinks it, and the second suspends it.
The baseline is a borrower that ignores SIGTERM, like a training script that cannot stop cleanly.
A gang of two that heeds the notice is timed from the end of its save to the owner's first process.
It also times a call of `should_stop()` in a job, beside the usual way: looking for a flag file.
"""

import argparse
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import shoal
from benchmarks.controller import shoal_up
from benchmarks.support.figures import print_figure

CONFIG = """
[queues.owner]
capacity = 100
[queues.borrower]
capacity = 0
[preemption]
grace = "20s"
[nodes.n]
cpus = 4
"""
TRAINING = """
import time, numpy, shoal
def gradient(state, data):
    time.sleep(0.05)
    return state
shoal.iterate(numpy.ones(1_000_000), partitions=8, load=int, map=gradient, update=lambda s, t: s)
"""
HEEDING = """
import time, shoal
shoal.should_stop()
print("up", flush=True)
while not shoal.should_stop():
    time.sleep(0.05)
time.sleep(0.5)  # its save
print(time.time(), flush=True)
shoal.requeue()
"""
POLLING = """
import os, timeit, shoal
shoal.should_stop()
for poll in (shoal.should_stop, lambda: os.path.exists("stop")):
    print(timeit.timeit(poll, number=100_000) / 100_000)
"""


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=5)
    options = parser.parse_args(argv)
    waits: dict[str, list[float]] = {"shrinking": [], "suspension": []}
    with shoal_up(CONFIG) as cluster:
        client = cluster.client
        _time_should_stop(client)
        job = client.submit([sys.executable, "-c", TRAINING], workers="2:4", queue="borrower")
        for _ in range(options.trials):
            owners = []
            for workers, seconds in zip((4, 2), waits.values(), strict=True):
                _await_iterations(client, job, workers)
                owners.append(_start_owner_job(client, seconds))
            for owner in owners:
                client.cancel(owner)
        _await_iterations(client, job, 4)
        repeated = client.status(job).rounds_repeated
        client.cancel(job)
        client.wait(job)
        after_saves = [_time_handover(client) for _ in range(options.trials)]
        stubborn = ["sh", "-c", "trap '' TERM; echo up; sleep 600"]
        job = client.submit(stubborn, cpus=4, queue="borrower")
        _until(lambda: client.logs(job))
        _start_owner_job(client, killing := [])
    for how, seconds in waits.items():
        print_figure(f"seconds to the owner's start, by {how}", seconds, below=2)
        print_figure("  over waiting out the grace", [statistics.median(seconds) / killing[0]])
    print_figure("seconds from the end of a save to the owner's start", after_saves, below=0.5)
    print_figure("iterations repeated", [repeated], below=0)


def _time_should_stop(client: shoal.Client) -> None:
    job = client.submit([sys.executable, "-c", POLLING], queue="owner")
    client.wait(job)
    call, flag_file = (float(line.split()[-1]) for line in client.logs(job).splitlines())
    print_figure("microseconds for a call of should_stop", [call * 1e6], below=100)
    print_figure("  over looking for a flag file", [call / flag_file])


def _start_owner_job(client: shoal.Client, waits: list[float]) -> str:
    """Submit a job to the owner's queue, append its wait to `waits`, and return its id."""
    job = client.submit(["sleep", "600"], workers=2, queue="owner")
    _until(lambda: len(client.events(job)) == 3)
    submitted, _, both_started = client.events(job)
    waits.append(both_started.time - submitted.time)
    return job


def _time_handover(client: shoal.Client) -> float:
    """Preempt a job that heeds the notice, and return the seconds from its save to the owner."""
    job = client.submit([sys.executable, "-c", HEEDING], workers=2, cpus=2, queue="borrower")
    _until(lambda: client.logs(job).count("up") == 2)
    owner = client.submit(["date", "+%s.%N"], cpus=4, queue="owner")
    client.wait(owner)
    client.cancel(job)
    client.wait(job)
    # A rank that was started again, and then cancelled, has saved once more.
    saved = sorted(map(float, re.findall(r"\d+\.\d+", client.logs(job))))[1]
    return float(client.logs(owner).split()[-1]) - saved


def _await_iterations(client: shoal.Client, job: str, workers: int) -> None:
    _until(lambda: [s.workers for s in client.status(job).workers_over_time[-1:]] == [workers])
    before = _until(lambda: client.status(job).progress).rounds
    _until(lambda: client.status(job).progress.rounds > before + 2)


def _until(condition: Callable):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        if time.monotonic() > deadline:
            sys.exit("the cluster did not do as expected within two minutes")
        time.sleep(0.05)
    return value


if __name__ == "__main__":
    main(sys.argv[1:])
