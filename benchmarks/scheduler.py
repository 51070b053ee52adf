"""Time the scheduler alone on a large cluster: `python -m benchmarks.scheduler`.

There are ten queues of ten leaves. Plain jobs are one worker of 4 CPUs. Mixed jobs differ in size,
gang, GPUs and time limit, so that many block and reserve. In bulk, all are submitted and then
placed on the empty cluster. In the steady state the cluster is full: one job ends, one is
submitted, and the scheduler is asked what can start.
"""

import argparse
import gc
import random
import sys
import time
from collections.abc import Sequence

from benchmarks.support.figures import print_figure
from shoal.records.jobs import JobSpec, Mode
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources
from shoal.scheduler import Allocation, Policy, Scheduler
from shoal.scheduler.policy import Queue, Share

RATE_TARGET = 5000
GIB = 1 << 30


class Workload:
    """A scheduler with many nodes, and a seeded stream of jobs to submit, place and end."""

    def __init__(self, nodes: int, is_mixed: bool) -> None:
        self.is_mixed = is_mixed
        self.rng, self.now, self.submitted = random.Random(0), 0.0, 0
        parents = [_queue(f"t{t}", [_queue(f"t{t}.q{q}") for q in range(10)]) for t in range(10)]
        self.scheduler = Scheduler(Policy(root=_queue("", parents)))
        self.held: dict[str, list[Allocation]] = {}
        self.running: list[str] = []
        self.specs: dict[str, JobSpec] = {}
        for index in range(nodes):
            resources = Resources.of(32, 128 * GIB, 0 if index % 4 else 8)
            self.scheduler.set_node(NodeSpec(name=f"n{index}", resources=resources), usable=True)

    def random_spec(self) -> JobSpec:
        rng = self.rng
        queue = f"t{rng.randrange(10)}.q{rng.randrange(10)}"
        if not self.is_mixed:
            return JobSpec(command=("true",), resources=Resources.of(4, 8 * GIB), queue=queue)
        workers, cpus = rng.choice([1] * 7 + [2, 4, 8]), rng.choice([1, 1, 2, 4, 8])
        return JobSpec(
            command=("true",),
            mode=Mode.GANG,
            min_workers=workers,
            max_workers=workers,
            resources=Resources.of(cpus, cpus * rng.choice([2, 4]) * GIB, int(rng.random() < 0.15)),
            queue=queue,
            priority=rng.choice([0, 0, 0, 1]),
            time_limit=rng.choice([None, None, 3600.0]),
        )

    def submit(self, spec: JobSpec) -> None:
        self.submitted += 1
        job, user = str(self.submitted), f"u{self.submitted % 3}"
        self.specs[job] = spec
        self.scheduler.add_job(self.scheduler.admit(job, self.submitted, user, spec))
        self.scheduler.ask(job, spec.min_workers, spec.max_workers)

    def place(self) -> int:
        """Run the scheduler once, and return how many workers it placed."""
        self.now += 0.1
        granted = self.scheduler.schedule(self.now)
        for allocation in granted:
            if allocation.job not in self.held:
                self.running.append(allocation.job)
                if limit := self.specs[allocation.job].time_limit:
                    self.scheduler.set_deadline(allocation.job, self.now + limit)
            self.held.setdefault(allocation.job, []).append(allocation)
        return len(granted)

    def end_one(self) -> None:
        job = self.running.pop(self.rng.randrange(len(self.running)))
        for allocation in self.held.pop(job):
            self.scheduler.release(allocation)
        self.scheduler.remove_job(job)


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=10_000, help="pending")
    parser.add_argument("--steps", type=int, default=5000, help="of the steady state")
    options = parser.parse_args(argv)
    if options.nodes < 8 or options.jobs < 10 or options.steps < 1:
        parser.error("give at least 8 nodes, 10 jobs and 1 step")
    print(f"{options.nodes} nodes and 100 queues; processor time on one core")
    for kind in ("plain", "mixed"):
        usual, tenfold = (
            _measure(options.nodes, options.jobs * times, options.steps, kind == "mixed")
            for times in (1, 10)
        )
        for name, value in usual.items():
            target = RATE_TARGET if name.endswith("placements/s") else None
            print_figure(f"{kind} jobs, {name}", [value], above=target)
            if name.endswith(", s") and value:
                print_figure(
                    "  with ten times the jobs, over that", [tenfold[name] / value], below=10
                )


def _measure(nodes: int, jobs: int, steps: int, is_mixed: bool) -> dict[str, float]:
    """Time bulk placement, the steady state and a preemption round. Return figures by name."""
    gc.collect()  # or the previous workload, ten times as large, is freed in this one's time
    load = Workload(nodes, is_mixed)
    specs = [load.random_spec() for _ in range(jobs)]
    start = time.process_time()
    for spec in specs:
        load.submit(spec)
    submitted = time.process_time()
    placed, filled = load.place(), time.process_time()
    figures = {
        "bulk, placements/s": placed / (filled - submitted),
        "bulk, submit and place all, s": filled - start,
    }

    while load.submitted - len(load.running) < jobs:
        for _ in range(jobs - load.submitted + len(load.running)):
            load.submit(load.random_spec())
        load.place()
    specs = [load.random_spec() for _ in range(steps)]
    start, placed = time.process_time(), 0
    for spec in specs:
        load.end_one()
        load.submit(spec)
        placed += load.place()
    seconds = time.process_time() - start
    held = sum(load.scheduler.held_on(f"n{index}").cpus for index in range(nodes))

    start = time.process_time()
    load.scheduler.preempt(load.now)
    return figures | {
        "steady state, placements/s": placed / seconds,
        "steady state, all steps, s": seconds,
        "steady state, CPUs in use, %": 100 * held / (32 * nodes),
        "one round of preemption, s": time.process_time() - start,
    }


def _queue(path: str, children: Sequence[Queue] = ()) -> Queue:
    return Queue(path=path, children=tuple(children), shares={"": Share(weight=1)})


if __name__ == "__main__":
    main(sys.argv[1:])
