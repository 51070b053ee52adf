"""The soak test, `make soak`: jobs of every mode run under random faults.

Processes are killed, or frozen and woken, and the wall clock is stepped inside them. SOAK_SECONDS
and SOAK_SEED vary it. In the last third no agent or controller is killed, so that anything they
leak accumulates.
"""

import os
import random
import shlex
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support import training
from support.cli import wait_until
from support.clock import SteppedClock
from support.cluster import cluster_up

SECONDS = float(os.environ.get("SOAK_SECONDS", 600))
SEED = int(os.environ.get("SOAK_SEED", random.randrange(10**6)))
MAX_UNFINISHED = 6
CPUS = 9
# Shorter and longer than the silence after which a node is lost.
FREEZE_SECONDS = [0.2, 1, 3, 12]
# No job runs this long, but each step of the clock is longer.
TIME_LIMIT = 3000
CLOCK_STEPS = [3600, -7200, 86400, -86400]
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


def wake(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.resume()


def shuffled(weights, rng):
    """Yield faults without end, in shuffled rounds, so that even the rarest comes up in each."""
    while True:
        yield from rng.sample(list(weights), sum(weights.values()), counts=weights.values())


class Soak:
    """The state of a soak run: it submits random jobs, injects faults and checks the outcomes.

    `marker` is an environment variable that identifies the run's processes.
    """

    def __init__(self, cluster, marker, clock):
        self.cluster, self.marker, self.rng = cluster, marker, random.Random(SEED)
        self.clock, self.frozen, self.alarms = clock, [], []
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
            time_limit=rng.choice([None, TIME_LIMIT]),
            env=self.marker | self.clock.env,
        )
        self.jobs[job] = kind, directory, settings

    def unfinished(self):
        return self.cluster.client.jobs(history=0)

    def inject(self, fault):
        with suppress(psutil.NoSuchProcess, IndexError):  # there is no process or job to hit
            fault()
            self.injected[fault.__name__] += 1

    def a_worker(self):
        pids = {worker.pid for job in self.unfinished() for worker in job.workers}
        return self.rng.choice([process for process in self.processes() if process.pid in pids])

    def a_fork_server(self):
        return self.rng.choice(self.rng.choice(self.cluster.agents()).children())

    def a_supervisor(self):
        return self.rng.choice(self.a_fork_server().children())

    def freeze(self, *processes, for_good=False):
        """Stop the processes, and wake them after a while unless `for_good`."""
        self.frozen += processes
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        if not for_good:
            in_any_order = self.rng.sample(processes, len(processes))
            alarm = threading.Timer(self.rng.choice(FREEZE_SECONDS), wake, [in_any_order])
            self.alarms.append(alarm)
            alarm.start()

    def freeze_a_worker(self):
        self.freeze(self.a_worker())

    def freeze_a_supervisor(self):
        self.freeze(self.a_supervisor())

    def freeze_a_fork_server(self):
        self.freeze(self.a_fork_server())

    def freeze_an_agent(self):
        self.freeze(self.rng.choice(self.cluster.agents()))

    def freeze_a_node(self):
        agent = self.rng.choice(self.cluster.agents())
        self.freeze(agent, *agent.children(recursive=True))

    def freeze_one_for_good(self):
        """Freeze a process of shoal's own, which shoal must then treat as dead."""
        agent = self.rng.choice(self.cluster.agents())
        victim = self.rng.choice([lambda: agent, self.a_fork_server, self.a_supervisor])()
        self.freeze(victim, for_good=True)

    def freeze_the_controller(self):
        self.freeze(psutil.Process(self.cluster.process.pid))
        self.alarms[-1].join()

    def step_the_clock(self):
        self.clock.step(self.rng.choice(CLOCK_STEPS))

    def wake_all(self):
        for alarm in self.alarms:
            alarm.cancel()
        wake(self.frozen)

    def kill_a_worker(self):
        self.a_worker().kill()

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

    def has_supervisors(self):
        with suppress(psutil.Error):
            return any(each.cmdline() == each.parent().cmdline() for each in self.processes())
        return True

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
        # A worker that was given up may turn out to have finished.
        lost = {e.worker_id for e in events if e.type == "worker_lost"}
        late = Counter(e.worker_id for e in events if e.reason == "had finished on its lost node")
        assert late <= Counter(lost), f"job {job}: a worker was found without being lost"
        ends = Counter(e.worker_id for e in events if e.worker is not None) - starts - late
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
def test_soak(tmp_path, request):
    print(f"\nSOAK_SEED={SEED}, for {SECONDS:g} s, in {tmp_path}")
    marker = {"SOAK": str(tmp_path)}
    clock, config = SteppedClock(tmp_path), CONFIG.format(share=50, rest=50, grace=5)
    with cluster_up(tmp_path, config, env=marker | clock.env) as cluster:
        soak, end = Soak(cluster, marker, clock), time.monotonic() + SECONDS
        request.addfinalizer(soak.wake_all)
        cluster.wait(warm_up := cluster.submit("true", queue="a", workers=CPUS))
        # Supervisors, which are forks of the fork server, wait a moment for another worker.
        wait_until(lambda: not soak.has_supervisors())
        at_rest = soak.open_files()
        mild = {
            soak.kill_a_worker: 20,
            soak.cancel: 2,
            soak.reload: 4,
            soak.step_the_clock: 3,
            soak.freeze_a_worker: 3,
            soak.freeze_a_supervisor: 3,
            soak.freeze_a_fork_server: 2,
            soak.freeze_an_agent: 1,
            soak.freeze_a_node: 1,
            soak.freeze_the_controller: 1,
        }
        harsh = mild | {
            soak.kill_an_agent: 2,
            soak.kill_the_controller: 2,
            soak.freeze_one_for_good: 1,
        }
        mild_faults, harsh_faults = shuffled(mild, soak.rng), shuffled(harsh, soak.rng)
        while (left := end - time.monotonic()) > 0:
            for _ in range(MAX_UNFINISHED - len(soak.unfinished())):
                soak.submit()
            time.sleep(soak.rng.uniform(0, 2))
            soak.inject(next(harsh_faults if left > SECONDS / 3 else mild_faults))
        wait_until(lambda: not soak.unfinished(), timeout=300)
        soak.wake_all()
        wait_until(lambda: all(node.state == "up" for node in cluster.client.nodes()), timeout=120)

        assert [job.id for job in cluster.client.jobs(history=None)] == [warm_up, *soak.jobs]
        outcomes = Counter(map(soak.check, soak.jobs))
        events = Counter(e.type for job in soak.jobs for e in cluster.client.events(job))
        print(f"{len(soak.jobs)} jobs: {outcomes}\nfaults: {soak.injected}\nevents: {events}")
        billed = sum(usage.cpu_hours for usage in cluster.client.usage()) * 3600
        assert 0 < billed <= CPUS * (time.monotonic() - (end - SECONDS))
        assert not any(node.held.cpus for node in cluster.client.nodes())
        with suppress(AssertionError):
            wait_until(lambda: soak.open_files() == at_rest, timeout=30)
        assert soak.open_files() == at_rest, [p.cmdline() for p in soak.processes()]
        maps = [Path(f"/proc/{process.pid}/maps").read_text() for process in soak.processes()]
        assert not any("memfd:shoal" in each for each in maps)
        assert not [*cluster.home.glob("saves/*"), *cluster.home.glob("nodes/*/jobs/*/*.scratch")]
        assert cluster.stop() == 0
        wait_until(lambda: not soak.processes())
        for log in [*tmp_path.glob("up-*"), *cluster.home.glob("nodes/*/agent.log")]:
            assert "Traceback" not in log.read_text(), log.read_text()
        assert len(soak.injected) == len(harsh), "too short a soak to prove much"
