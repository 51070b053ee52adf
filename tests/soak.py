"""The soak test, `make soak`: jobs of every mode run under random faults.

SOAK_SECONDS and SOAK_SEED vary it. In the last third no agent or controller is killed, so that
anything they leak accumulates.
"""

import os
import random
import shlex
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support import training
from support.cli import wait_until
from support.cluster import cluster_up

SECONDS = float(os.environ.get("SOAK_SECONDS", 600))
SEED = int(os.environ.get("SOAK_SEED", random.randrange(10**6)))
MAX_UNFINISHED = 6
CONFIG = """
    [queues.a]
    capacity = {share}
    usage_half_life = "1m"
    [queues.b]
    capacity = {rest}
    [preemption]
    interval = "0.2s"
    grace = "{grace}s"
    [nodes.n]
    cpus = 3
    count = 3
"""
TRAININGS = [
    {"map_seconds": 0.004, "options": {"iterations": 120, "checkpoint_every": 0.5}},
    {"map_seconds": 0.002, "calls": 3, "options": {"iterations": 50, "partitions": 11}},
    {"size": 400_000, "reducer": True, "options": {"iterations": 25, "partitions": 5}},
]
ALLREDUCES = """
import numpy, shoal
world = shoal.world()
for turn in range(100):
    assert (world.allreduce(numpy.full(100_000, turn)) == turn * world.size).all()
"""
LOG_THE_END = "echo $SHOAL_WORKER >> ends"


class Soak:
    """The state of a soak run: it submits random jobs, injects faults and checks the outcomes.

    `marker` is an environment variable that identifies the run's processes.
    """

    def __init__(self, cluster, marker):
        self.cluster, self.marker, self.rng = cluster, marker, random.Random(SEED)
        self.jobs, self.cancelled, self.injected = {}, set(), Counter()

    def submit(self):
        rng, size, settings = self.rng, self.rng.randint(1, 4), self.rng.choice(TRAININGS)
        train = f"exec {shlex.join(training.command(settings))}"
        reduce = f"{shlex.join([sys.executable, '-c', ALLREDUCES])} && {LOG_THE_END}"
        sleep = f"setsid sleep 600 & sleep {rng.uniform(0, 2)}; {LOG_THE_END}"
        kind, mode, workers, script = rng.choice(
            [
                *[("training", "elastic", f"{rng.randint(1, size)}:{size + 1}", train)] * 3,
                ("training", "gang", size, train),
                ("shell", "gang", size, reduce),
                ("shell", "independent", 3 * size, sleep),
                ("failing", "gang", size, "exit 3"),
            ]
        )
        (directory := self.cluster.directory / f"job-{len(self.jobs)}").mkdir()
        job = self.cluster.submit(
            f"cd {directory.name}; {script}",
            mode=mode,
            workers=workers,
            queue=rng.choice("ab"),
            priority=rng.choice([0, 0, 0, 1]),
            max_restarts=1 if kind == "failing" else 100,
            env=self.marker,
        )
        self.jobs[job] = kind, directory, settings

    def unfinished(self):
        return self.cluster.client.jobs(history=0)

    def inject(self, fault):
        with suppress(psutil.NoSuchProcess, IndexError):  # there is no process or job to hit
            fault()
            self.injected[fault.__name__] += 1

    def kill_a_worker(self):
        pids = {worker.pid for job in self.unfinished() for worker in job.workers}
        self.rng.choice([process for process in self.processes() if process.pid in pids]).kill()

    def kill_an_agent(self):
        self.rng.choice(self.cluster.agents()).kill()

    def kill_the_controller(self):
        self.cluster.kill()
        self.cluster.client.close()
        time.sleep(self.rng.uniform(0, 2))
        self.cluster.start()

    def cancel(self):
        self.cancelled.add(job := self.rng.choice(self.unfinished()).id)
        self.cluster.client.cancel(job)

    def reload(self):
        share, grace = self.rng.choice([20, 50, 80]), self.rng.choice([0.1, 5])
        self.cluster.configure(CONFIG.format(share=share, rest=100 - share, grace=grace))
        self.cluster.client.reload()

    def processes(self):
        """Return all processes of the cluster and its jobs, including orphaned ones."""
        return [
            process
            for process in psutil.process_iter(["environ"])
            if self.marker.items() <= (process.info["environ"] or {}).items()
        ]

    def open_files(self):
        """Return each process's count of open files, sorted, not counting clients' connections."""
        port = int(self.cluster.address.rpartition(":")[2])
        with suppress(psutil.NoSuchProcess):
            return sorted(
                process.num_fds() - sum(c.laddr.port == port for c in process.net_connections())
                for process in self.processes()
            )

    def check(self, job):
        """Check an ended job's events and result, and return a label for its kind of outcome."""
        (kind, directory, settings), status = self.jobs[job], self.cluster.client.status(job)
        events = self.cluster.client.events(job)
        assert [event.seq for event in events] == list(range(1, len(events) + 1))
        assert events[-1].type == f"job_{status.state}"
        starts = Counter(e.worker_id for e in events if e.type == "worker_started")
        ends = Counter(e.worker_id for e in events if e.worker is not None) - starts
        assert starts <= ends, f"job {job}: a worker's end is not recorded"
        assert set(ends.values()) <= {1}, f"job {job}: a worker ended twice"
        if job in self.cancelled and status.state == "cancelled":
            return "cancelled"
        assert status.state == ("failed" if kind == "failing" else "succeeded"), status
        if kind == "training":
            assert training.digests(directory) == training.undisturbed(settings), status
        if kind == "shell":
            assert len(set((directory / "ends").read_text().split())) == status.max_workers, status
        return f"{kind}, {status.mode}"


@pytest.mark.timeout(SECONDS + 600)
def test_soak(tmp_path):
    print(f"\nSOAK_SEED={SEED}, for {SECONDS:g} s, in {tmp_path}")
    marker, shared_before = {"SOAK": str(tmp_path)}, set(os.listdir("/dev/shm"))
    with cluster_up(tmp_path, CONFIG.format(share=50, rest=50, grace=5), env=marker) as cluster:
        soak, end = Soak(cluster, marker), time.monotonic() + SECONDS
        cluster.wait(warm_up := cluster.submit("true", queue="a", workers=9))
        at_rest = soak.open_files()
        mild = {soak.kill_a_worker: 10, soak.cancel: 1, soak.reload: 2}
        harsh = mild | {soak.kill_an_agent: 1, soak.kill_the_controller: 1}
        while (left := end - time.monotonic()) > 0:
            for _ in range(MAX_UNFINISHED - len(soak.unfinished())):
                soak.submit()
            time.sleep(soak.rng.uniform(0, 2))
            faults = harsh if left > SECONDS / 3 else mild
            soak.inject(*soak.rng.choices(list(faults), faults.values()))
        wait_until(lambda: not soak.unfinished(), timeout=300)

        assert [job.id for job in cluster.client.jobs(history=None)] == [warm_up, *soak.jobs]
        outcomes = Counter(map(soak.check, soak.jobs))
        events = Counter(e.type for job in soak.jobs for e in cluster.client.events(job))
        print(f"{len(soak.jobs)} jobs: {outcomes}\nfaults: {soak.injected}\nevents: {events}")
        assert len(soak.injected) == len(harsh), "too short a soak to prove much"
        assert not any(node.held.cpus for node in cluster.client.nodes())
        with suppress(AssertionError):
            wait_until(lambda: soak.open_files() == at_rest, timeout=30)
        assert soak.open_files() == at_rest, [p.cmdline() for p in soak.processes()]
        maps = [Path(f"/proc/{process.pid}/maps").read_text() for process in soak.processes()]
        assert not any("memfd:shoal" in each for each in maps)
        assert not [*cluster.home.glob("saves/*"), *cluster.home.glob("nodes/*/jobs/*/*.scratch")]
        assert cluster.stop() == 0
        wait_until(lambda: not soak.processes())
        assert set(os.listdir("/dev/shm")) <= shared_before
        for log in [*tmp_path.glob("up-*"), *cluster.home.glob("nodes/*/agent.log")]:
            assert "Traceback" not in log.read_text(), log.read_text()
