"""The soak's jobs: every kind, submitted in a seeded order, and kept at work until it is hit."""

import itertools
import shlex
import subprocess
import sys
import threading
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import shoal
from soak.journal import COMPUTE, WITNESS
from soak.testbed import NODE_CPUS, NODE_GPUS

# A part also has one job of `Run`, its first. Each start of it costs as much as ten of these.
KINDS = {
    "gang": 2,
    "independent": 4,
    "iterate": 4,
    "notice": 2,
    "array": 3,
    "chain": 3,
    "batch": 2,
    "shell": 2,
    "failing": 1,
}
# No job runs this long, but each step of the clock is longer.
_TIME_LIMIT = "20h"
_WORK = "work worker; note end"
_TASK = 'note task "$SLURM_STEP_ID" "$SLURM_PROCID"; work task'
_BATCH = """
    until srun sh -c {task} & note ready srun $!; wait $!; do sleep 0.2; done
    until srun true; do sleep 0.2; done
    note end
"""


def shuffled(weights, rng):
    """Yield choices without end, in shuffled rounds, so that even the rarest comes up in each."""
    while True:
        yield from rng.sample(list(weights), sum(weights.values()), counts=weights.values())


def witnessed(script, *, is_worker=True):
    return f". {shlex.quote(str(WITNESS))}; {'begin;' if is_worker else ''} {script}"


@dataclass
class Job:
    """A job that the soak has asked for. It has an `id` once the controller has given one."""

    name: str
    kind: str
    go: Path  # it finishes once this file exists
    hits_left: int
    id: str | None = None
    after: "Job | None" = None
    is_cancelled: bool = False
    refusal: str = ""
    client: subprocess.Popen | None = field(default=None, repr=False)  # a shell's

    def hit(self):
        self.hits_left -= 1
        if self.hits_left <= 0:
            self.go.touch()


@dataclass
class Exec:
    """A command that copies `sent` to its output, inside a job, and what came of it."""

    job: str
    sent: bytes = field(repr=False)
    outcome: subprocess.CompletedProcess | Exception | None = None


class Workload:
    """Submits jobs and execs, and remembers what was asked and what was acknowledged."""

    def __init__(self, testbed, rng):
        self.jobs, self.execs = {}, []
        self._testbed, self._rng = testbed, rng
        self._kinds = itertools.chain(["run"], shuffled(KINDS, rng))

    def submit_next(self):
        self.submit(next(self._kinds))

    def submit(self, kind):
        rng = self._rng
        size, gpus = rng.randint(1, 3), int(rng.random() < 0.3)
        options = {
            "queue": rng.choice("ab"),
            "priority": rng.choice([0, 0, 0, 1]),
            "time_limit": rng.choice([None, _TIME_LIMIT]),
            "max_restarts": 1000,
        }
        compute = f"exec {shlex.join([sys.executable, str(COMPUTE), kind])}"
        job = self._new(kind, rng.randint(3, 16))
        match kind:
            case "gang" | "notice":
                self._submit(job, compute, workers=2, gpus=gpus, **options)
            case "iterate":
                self._submit(job, compute, workers=(min(size, 2), 3), **options)
            case "run":
                job.hits_left, options["priority"] = 12, 2
                options["queue"] = rng.choice(["a", "owner", "owner"])  # seldom preempted
                self._submit(job, compute, workers=(1, 2), **options)
            case "independent":
                self._submit(job, _WORK, mode="independent", workers=size + 1, gpus=gpus, **options)
            case "array":
                self._submit(job, _WORK, array=f"0-{2 * size}%2", gpus=gpus, **options)
            case "chain":
                if self._submit(job, _WORK, workers=size, gpus=gpus, **options):
                    (second := self._new(kind, job.hits_left)).after = job
                    self._submit(second, _WORK, after=job.id, **options)
            case "failing":
                self._submit(job, "exit 3", workers=size, **options | {"max_restarts": 1})
            case "batch":
                self._sbatch(job, min(size, 2), options["queue"])
            case "shell":
                self._shell(job, options["queue"], gpus)
        return job

    def submit_brief(self, **options):
        """Submit a job that ends at once, to the queue with the largest guarantee."""
        (job := self._new("brief", 0)).hit()
        self._submit(job, "note end", queue="owner", max_restarts=1000, **options)
        return job

    def submit_probes(self):
        """Submit jobs that need every CPU and every GPU of the cluster."""
        nodes, gpus = len(NODE_GPUS), sum(NODE_GPUS.values())
        return [
            self.submit_brief(workers=nodes, cpus=NODE_CPUS),
            self.submit_brief(workers=gpus, gpus=1),
        ]

    def start_exec(self, job):
        self.execs.append(started := Exec(job, self._rng.randbytes(100_000)))
        script = witnessed("note ready exec; sleep 1; cat", is_worker=False)

        def run():
            try:
                with shoal.Client(self._testbed.address, self._testbed.token) as client:
                    started.outcome = client.exec(job, ["sh", "-c", script], input=started.sent)
            except Exception as error:
                started.outcome = error

        threading.Thread(target=run, daemon=True).start()
        return started

    def counts(self):
        counts = Counter(job.kind for job in self.jobs.values() if job.id)
        return counts + Counter(exec=len(self.execs))

    def _new(self, kind, hits):
        name = f"{kind}-{len(self.jobs)}"
        job = self.jobs[name] = Job(name, kind, self._testbed.directory / f"go-{name}", hits)
        return job

    def _submit(self, job, script, **options):
        try:
            job.id = self._testbed.client.submit(
                ["sh", "-c", witnessed(script)],
                name=job.name,
                env={"SOAK_GO": str(job.go)},
                **options,
            )
        except shoal.ShoalError as error:
            job.refusal = str(error)
        return job.id

    def _sbatch(self, job, nodes, queue):
        script = _BATCH.format(task=shlex.quote(witnessed(_TASK, is_worker=False)))
        done = subprocess.run(
            ["sbatch", "--parsable", f"-N{nodes}", "-J", job.name, "-p", queue],
            input=f"#!/bin/sh\n{witnessed(script)}",
            cwd=self._testbed.directory,
            env=self._testbed.env | {"SOAK_GO": str(job.go)},
            capture_output=True,
            text=True,
        )
        job.id, job.refusal = (None, done.stderr) if done.returncode else (done.stdout.strip(), "")

    def _shell(self, job, queue, gpus):
        flags = ["--name", job.name, "--queue", queue, "--gpus", gpus]
        with (self._testbed.directory / f"{job.name}.log").open("wb") as log:
            job.client = self._testbed.popen(
                *["shell", *flags, "--", "sh", "-c", witnessed(_WORK)],
                env={"SOAK_GO": job.go},
                stdout=log,
                stderr=log,
            )
