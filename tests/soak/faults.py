"""The soak's faults. Each is counted only if it hit something that was at work."""

import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import psutil

import shoal
from shoal.records.arrays import base_id
from soak.testbed import NODE_CPUS, config, is_alive
from soak.workload import Job

# How often each fault comes up. Faults of the second table end a process of shoal's own, so the
# last third of a part has none: what such a process leaks must have time to show.
MILD = {
    "kill_worker": 80,
    "freeze_worker": 40,
    "kill_supervisor": 8,
    "freeze_supervisor": 14,
    "freeze_fork_server": 6,
    "freeze_agent": 8,
    "freeze_node": 5,
    "freeze_controller": 5,
    "step_clock": 16,
    "fill_controller_disk": 5,
    "fill_node_disk": 5,
    "preempt": 12,
    "requeue": 6,
    "drain": 2,
    "cancel": 2,
    "reload": 3,
    "run_exec": 12,
}
HARSH = {"kill_controller": 3, "kill_agent": 1, "kill_fork_server": 1, "freeze_for_good": 1}
# Mostly short, and now and then longer than the silence after which a node is lost.
_SECONDS = [0.1, 0.1, 0.3, 0.3, 1, 1, 3]
_NODE_SECONDS = [*_SECONDS, 12]
_CLOCK_STEPS = [86400, -86400, 30 * 86400, -30 * 86400]


class NoTarget(Exception):
    """There is nothing for this fault to hit at present."""


class Target(NamedTuple):
    """A process of a job. Its `role` is worker, task, srun or exec."""

    process: psutil.Process
    job: Job
    role: str
    node: str


class Faults:
    """Injects faults, undoes those that last a while, and counts those that hit."""

    def __init__(self, testbed, workload, rng, log):
        self.counts, self.by_kind = Counter(), Counter()
        self.left_frozen = []  # shoal must get rid of these by itself
        self.unfinished = []  # the statuses of the jobs, as last seen
        self._testbed, self._workload, self._rng, self._log = testbed, workload, rng, log
        self._targets, self._nodes, self._frozen = [], {}, set()
        self._undoings, self._unknown = [], []

    def learn(self, entries):
        """Take the processes that the journal says are at work as targets."""
        jobs = {job.id: job for job in self._workload.jobs.values()}
        entries, self._unknown = self._unknown + entries, []
        for entry in entries:
            if entry.what == "start":
                self._nodes[entry.worker] = entry.details[0]
            if entry.what != "ready":
                continue
            if (job := jobs.get(base_id(entry.worker.job))) is None:
                self._unknown.append(entry)  # a shell's id is learnt later
            else:
                role, *child = entry.details
                with suppress(psutil.NoSuchProcess):
                    process = psutil.Process(int(child[0]) if child else entry.pid)
                    self._targets.append(Target(process, job, role, self._nodes.get(entry.worker)))
        self._targets = [target for target in self._targets if is_alive(target.process)]

    def inject(self, name):
        """Try the fault of this name. False if it has to wait for a target."""
        try:
            getattr(self, name)()
        except (NoTarget, psutil.NoSuchProcess):
            return False
        return True

    def undo_due(self):
        """Wake, free or restart whatever is due, and return whether anything is left to undo."""
        now, undoings, self._undoings = time.monotonic(), self._undoings, []
        for due, undo in undoings:
            try:
                if due > now:
                    raise NoTarget
                undo()
            except NoTarget:
                self._undoings.append((due, undo))
        return bool(self._undoings)

    def count(self, name, what, job=None):
        self.counts[name] += 1
        self._log(f"{name}: {what}" + (f" of job {job.id} ({job.name})" if job else ""))
        if job is not None:
            self.by_kind[job.kind] += 1
            job.hit()

    # Kills

    def kill_worker(self):
        target = self._target()
        self._kill(target.process)
        self.count(f"kill {target.role}", target.process.pid, target.job)

    def kill_supervisor(self):
        supervisor, job = self._supervisor()
        self._kill(supervisor)
        self.count("kill supervisor", supervisor.pid, job)

    def kill_fork_server(self):
        self._kill(server := self._fork_server())
        self.count("kill fork server", server.pid)

    def kill_agent(self):
        self._kill(agent := self._agent())
        self.count("kill agent", agent.pid)

    def kill_controller(self):
        """Kill the controller just after it has acknowledged a job, and start another."""
        self._require_controller()
        self._workload.submit_brief()
        self._testbed.kill()
        self._testbed.client.close()
        self.count("restart controller", self._testbed.process.pid)
        self._later(self._rng.uniform(0, 2), self._start_controller)

    # Freezes

    def freeze_worker(self):
        target = self._target()
        self._freeze([target.process], _SECONDS)
        self.count(f"freeze {target.role}", target.process.pid, target.job)

    def freeze_supervisor(self):
        supervisor, job = self._supervisor()
        self._freeze([supervisor], _SECONDS)
        self.count("freeze supervisor", supervisor.pid, job)

    def freeze_fork_server(self):
        self._freeze([server := self._fork_server()], _SECONDS)
        self.count("freeze fork server", server.pid)

    def freeze_agent(self):
        self._freeze([agent := self._agent()], _NODE_SECONDS)
        self.count("freeze agent", agent.pid)

    def freeze_node(self):
        agent = self._agent()
        self._freeze([agent, *agent.children(recursive=True)], _NODE_SECONDS)
        self.count("freeze node", agent.pid)

    def freeze_controller(self):
        self._require_controller()
        (controller := psutil.Process(self._testbed.process.pid)).suspend()
        self._testbed.is_frozen = True
        self.count("freeze controller", controller.pid)

        def wake():
            controller.resume()
            self._testbed.is_frozen = False

        self._later(self._rng.choice(_SECONDS), wake)

    def freeze_for_good(self):
        pick = self._rng.choice([self._agent, self._fork_server, lambda: self._supervisor()[0]])
        self._freeze([victim := pick()], None)
        self.left_frozen.append(victim)
        self.count("freeze for good", f"{victim.pid}, {victim.cmdline()[3:]}")

    # Clocks and disks

    def step_clock(self):
        self._target()
        self._testbed.clock.step(seconds := self._rng.choice(_CLOCK_STEPS))
        self.count("step clock", f"{seconds:+} s")

    def fill_controller_disk(self):
        self._require_controller()
        self._fill("controller")
        if self._workload.submit_brief().refusal:
            self.count("fill controller's disk", "a job was refused")

    def fill_node_disk(self):
        self._fill(node := self._target("worker").node)
        self.count("fill node's disk", node)

    # What users and admins do

    def preempt(self):
        """Ask for more than any node has free. The victims' events are what is counted."""
        self._require_controller()
        if sum(status.name.startswith("brief") for status in self.unfinished) < 3:
            nodes = self._testbed.client.nodes()
            free = max(node.capacity.cpus - node.held.cpus for node in nodes)
            self._workload.submit_brief(cpus=min(free + 1, NODE_CPUS))

    def requeue(self):
        job = self._running_job()
        with suppress(shoal.ShoalError):  # it has just ended, or is a shell
            self._testbed.client.requeue(job.id)

    def drain(self):
        self._require_controller()
        node = self._target("worker").node
        self._testbed.client.drain(node, force=True)
        self.count("drain node", node)

        def resume():
            self._require_controller()
            self._testbed.client.resume(node)

        self._later(self._rng.choice(_SECONDS), resume)

    def cancel(self):
        (job := self._running_job()).is_cancelled = True
        self._testbed.client.cancel(job.id)

    def reload(self):
        self._require_controller()
        self._testbed.configure(config(self._rng.choice([10, 25, 40]), self._rng.choice([0.1, 3])))
        self._testbed.client.reload()

    def run_exec(self):
        self._workload.start_exec(self._running_job().id)

    def _pick(self, choices):
        if not choices:
            raise NoTarget
        return self._rng.choice(choices)

    def _target(self, role=None):
        """Return a process at work, of a job that is not yet left in peace to finish."""
        with_tasks = {target.job.name for target in self._targets if target.role == "task"}
        targets = [
            target
            for target in self._targets
            if target.job.hits_left > 0
            and role in (None, target.role)
            and target.process not in self._frozen
            and (target.role != "srun" or target.job.name in with_tasks)
        ]
        # The kind first, or those that start quickly would take most of the faults.
        kind = self._pick(sorted({target.job.kind for target in targets}))
        return self._pick([target for target in targets if target.job.kind == kind])

    def _running_job(self):
        self._require_controller()
        return self._target().job

    def _supervisor(self):
        target = self._target("worker")
        if target.job.kind == "shell" or (parent := target.process.parent()) is None:
            raise NoTarget  # a shell's parent serves its exec
        if "shoal.node.fork_server" not in parent.cmdline():
            raise NoTarget  # it is an orphan
        return parent, target.job

    def _fork_server(self):
        server = self._supervisor()[0].parent()
        if server is None or "shoal.node.fork_server" not in server.cmdline():
            raise NoTarget
        return server

    def _agent(self):
        if (agent := self._testbed.agent(self._target("worker").node)) is None:
            raise NoTarget
        return agent

    def _require_controller(self):
        if not self._testbed.answers or "controller" in self._testbed.full:
            raise NoTarget

    def _kill(self, process):
        if not is_alive(process):
            raise NoTarget
        process.kill()
        self._targets = [target for target in self._targets if target.process != process]

    def _freeze(self, processes, durations):
        """Stop the processes, and wake them in any order after one of `durations`, or never."""
        if processes[0] in self._frozen or not is_alive(processes[0]):
            raise NoTarget
        processes = [process for process in processes if process not in self._frozen]
        self._frozen.update(processes)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()

        def wake():
            self._frozen.difference_update(processes)
            for process in self._rng.sample(processes, len(processes)):
                with suppress(psutil.NoSuchProcess):
                    process.resume()

        if durations:
            self._later(self._rng.choice(durations), wake)

    def _fill(self, disk):
        if disk in self._testbed.full or not self._testbed.answers:
            raise NoTarget  # a controller that starts on a full disk says so, and exits
        self._testbed.fill(disk)
        self._later(self._rng.uniform(0.3, 2), lambda: self._testbed.free(disk))

    def _start_controller(self):
        if self._testbed.full:
            raise NoTarget
        self._testbed.launch()

    def _later(self, seconds, undo):
        self._undoings.append((time.monotonic() + seconds, undo))
