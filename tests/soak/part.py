"""One part of the soak: a new cluster, its share of the faults, a calm, and the checks."""

import json
import random
import signal
import sys
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from shoal.records.arrays import base_id
from soak import checks, leaks
from soak.faults import HARSH, MILD, Faults
from soak.journal import Journal
from soak.testbed import Patience, Testbed, is_alive
from soak.workload import Workload, shuffled

_UNFINISHED_JOBS = 7
# A fault without a target waits, and only so many may overtake it. So the mix of faults is the
# same on a slow machine, where most of the time no worker is ready.
_WAITING_FAULTS = 6
_FAULTS_PER_HARSH = 40


class Hang(Exception):
    """Something that must happen did not."""


class Part:
    """A run of `size` faults in `directory`, whose choices follow from `seed`."""

    patience = 150  # in rounds; shoal's own longest wait is a minute

    def __init__(self, directory, seed, size, digests):
        self.size, self.digests, self.violations = size, digests, []
        self.testbed, self.journal = Testbed(directory), Journal(directory)
        self.workload = Workload(self.testbed, random.Random(f"{seed} jobs"))
        self.faults = Faults(self.testbed, self.workload, random.Random(f"{seed} aim"), self.log)
        self.statuses, self.events = {}, {}
        self._rng, self._began = random.Random(f"{seed} faults"), time.monotonic()
        self._seen, self._look_at = set(), 0.0

    def log(self, line):
        print(f"{time.monotonic() - self._began:7.2f} {line}", flush=True)

    def run(self):
        """Run the part, and return its counts and its violations."""
        try:
            self.start()
            self.disturb()
            self.calm()
            self.check_at_rest()
        except Hang as hang:
            self.violations.append(f"hangs: {hang}")
        except Exception:
            self.violations.append(f"errors: {traceback.format_exc()}")
        self.journal.read()
        jobs, execs = list(self.workload.jobs.values()), self.workload.execs
        record = checks.Record(
            jobs, execs, self.statuses, self.events, self.journal.entries, self.digests
        )
        self.violations += [*checks.violations(record), *leaks.tracebacks(self.testbed)]
        if self.violations:
            self.testbed.keep_home()
            with (self.testbed.directory / "events").open("w") as file:
                file.writelines(f"{e}\n" for events in self.events.values() for e in events)
        ended = (self.statuses.get(job.id) for job in jobs)
        return {
            "faults": self.faults.counts,
            "faults aimed at jobs": self.faults.by_kind,
            "jobs": self.workload.counts(),
            "outcomes": Counter(str(status.state) for status in ended if status),
            "seen": {
                "starts of workers": len(record.entries("start")),
                "digests compared": len(record.entries("result")),
                "lost workers": len(record.all_events("worker_lost")),
                "overlaps with a lost node": len(record.entries("overlap")),
                "whole execs": sum(getattr(e.outcome, "returncode", 1) == 0 for e in execs),
            },
            "violations": self.violations,
        }

    def start(self):
        self.testbed.launch()
        self.wait_for(lambda: [] if self.testbed.answers else ["the controller's start"])
        self.testbed.connect()
        self.testbed.popen("slurm", "install", self.testbed.directory / "bin").wait()
        self.probe()
        self.wait_for(lambda: list(leaks.leaked_processes(self.testbed)))
        self._open_files = self.testbed.open_files()

    def disturb(self):
        faults, patience = self.faults, Patience(self.patience)
        harsh = shuffled(HARSH, self._rng)
        places = self._rng.sample(range(2 * self.size // 3), self.size // _FAULTS_PER_HARSH)
        due = {at: next(harsh) for at in places}
        mild, waiting = shuffled(MILD, self._rng), []
        while (done := faults.counts.total()) < self.size:
            self.look(submits=True)
            waiting += [due.pop(at) for at in sorted(due) if at <= done]
            waiting += [next(mild) for _ in range(_WAITING_FAULTS - len(waiting))]
            if played := next((name for name in waiting if faults.inject(name)), None):
                waiting.remove(played)
            if faults.counts.total() > done:
                patience.renew()
            elif patience.is_spent():
                self.collect()
                raise Hang(f"no job is at work for {waiting} to hit: {self.unfinished()}")
            time.sleep(0.08)

    def calm(self):
        """Let every job finish without further faults, and wait for that."""
        self.log("calm")
        for job in self.workload.jobs.values():
            job.go.touch()
        self.wait_for(lambda: ["the end of a fault"] * self.faults.undo_due())
        try:
            self.wait_for(self.unfinished)
            self.probe()
            # Faults may end any other shell or exec. So may an overloaded machine, now and then.
            if not any(self.probe_shell() for _ in range(3)):
                self.violations.append("wrong_execs: an undisturbed shell or exec keeps failing")
        finally:
            self.collect()

    def probe(self):
        """Wait until all nodes are up, and have run jobs that need all of their CPUs and GPUs."""
        client = self.testbed.client
        self.wait_for(lambda: [node.name for node in client.nodes() if node.state != "up"])
        self.workload.submit_probes()
        self.wait_for(self.unfinished)

    def probe_shell(self):
        """Run a shell with an exec in it, and return whether both succeeded."""
        shell, known = self.workload.submit("shell"), len(self.journal.entries)

        def ready():
            return [entry for entry in self.journal.entries[known:] if entry.what == "ready"]

        self.wait_for(lambda: [] if ready() or shell.client.poll() is not None else ["a shell"])
        if not ready():
            return False
        command = self.workload.start_exec(ready()[0].worker.job)
        self.wait_for(lambda: [] if command.outcome else ["an exec's end"])
        shell.go.touch()
        self.wait_for(self.unfinished)
        return shell.client.returncode == 0 == getattr(command.outcome, "returncode", None)

    def check_at_rest(self):
        with suppress(Hang):
            self.wait_for(lambda: leaks.leaks(self.testbed, self._open_files))
        self.violations += leaks.leaks(self.testbed, self._open_files)
        self.testbed.process.send_signal(signal.SIGINT)
        self.wait_for(lambda: [str(each) for each in self.testbed.processes()], looks=False)
        if code := self.testbed.process.wait():
            self.violations.append(f"errors: the controller exited with code {code}")

    def unfinished(self):
        """Return a description of each thing that has yet to end."""
        if not self.testbed.answers:
            return ["the controller's start"]
        jobs, execs = self.workload.jobs.values(), self.workload.execs
        # In this order, since a shell's client may still be about to submit its job.
        found = [f"{job.name}'s client" for job in jobs if job.client and job.client.poll() is None]
        found += [f"an exec in job {each.job}" for each in execs if each.outcome is None]
        for status in self.testbed.client.jobs(history=0):
            found.append(f"job {status.id} ({status.name}) is {status.state}")
        for process in filter(is_alive, self.faults.left_frozen):
            with suppress(psutil.NoSuchProcess):
                found += [f"{process.pid} is frozen"] * (process.status() == psutil.STATUS_STOPPED)
        return found

    def wait_for(self, missing, *, looks=True):
        """Wait until `missing()` is empty. Patience is renewed whenever it is shorter than ever."""
        patience, fewest = Patience(self.patience), None
        while left := missing():
            if fewest is None or len(left) < fewest:
                fewest = len(left)
                patience.renew()
            if patience.is_spent():
                raise Hang(f"still waiting for: {left}")
            if looks:
                self.look()
            time.sleep(0.25)

    def look(self, *, submits=False):
        """Undo the faults that are over, follow the journal and the jobs, and add a job."""
        testbed = self.testbed
        self.faults.undo_due()
        if testbed.process.poll() not in (None, -signal.SIGKILL):
            raise RuntimeError(f"the controller has exited: {testbed.log}")
        if testbed.answers and submits and time.monotonic() > self._look_at:
            self.faults.unfinished = unfinished = testbed.client.jobs(history=0)
            self._adopt(unfinished)
            ids = {status.id for status in unfinished}
            for job in self._seen - ids:
                self._read(testbed.client.status(job))
            self._seen = ids
            if len(ids) < _UNFINISHED_JOBS and "controller" not in testbed.full:
                self.workload.submit_next()
            else:
                self._look_at = time.monotonic() + 0.5
        self.faults.learn(self.journal.read())

    def collect(self):
        """Read every job's status and events, as the controller has them now."""
        self.statuses.clear()
        everything = self.testbed.client.jobs(history=None)
        self._adopt(everything)
        for status in everything:
            self._read(status)
        self.events = {job: self.events[job] for job in self.statuses}

    def _adopt(self, statuses):
        """Learn the ids of the shells, which their clients submit."""
        for status in statuses:
            if (job := self.workload.jobs.get(status.name)) and job.kind == "shell":
                job.id = status.id

    def _read(self, status):
        client = self.testbed.client
        for each in [status, *(client.elements(status.id) if status.array else [])]:
            is_new = each.id not in self.events
            self.statuses[each.id], self.events[each.id] = each, client.events(each.id)
            if is_new:
                self._count_stops(each)

    def _count_stops(self, status):
        """Count the preemptions and requeues that stopped a job. A gang's workers count as one."""
        job = next((x for x in self.workload.jobs.values() if x.id == base_id(status.id)), None)
        for event in self.events[status.id]:
            is_first = status.mode != "gang" or event.worker == 0
            if event.type == "worker_preempted" and is_first and "was preempted" in event.reason:
                self.faults.count("preempt", f"worker {event.worker}", job)
            elif event.type == "job_requeued" and "requeued by" in event.reason:
                self.faults.count("requeue", "all workers", job)


if __name__ == "__main__":
    directory, seed, size = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    digests = json.loads((directory.parent / "digests.json").read_text())
    result = Part(directory, seed, size, digests).run()
    directory.with_suffix(".json").write_text(json.dumps(result, indent=1))
