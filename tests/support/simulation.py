"""A fault simulation: the real job state machine and database, with fake nodes and a fake clock.

One seed picks the queues, the nodes, the jobs and the faults. Each step makes one move, commits its
effects as the controller does, and has `support.safety` judge the result. To extend it, add a
method to `Simulation.moves` or `.faults`, a field to `random_spec`, or a rule to `Checker`.
"""

import random
import tempfile
from collections import Counter, deque
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace
from support.policies import LABEL, USERS, random_policy, random_shape
from support.safety import Checker

from shoal.controller.storage.store import Store
from shoal.errors import Forbidden, JobRejected
from shoal.lifecycle import AdoptWorker, Cluster, Settings, StartWorker, StopWorker
from shoal.protocol.home import Home
from shoal.protocol.messages import WorkerReport
from shoal.records.arrays import base_id
from shoal.records.control import Changes
from shoal.records.dependencies import Condition
from shoal.records.jobs import Exit, JobSpec, Mode, OnTimeLimit, Progress, WorkerId
from shoal.records.membership import Address, Commit, Presence
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources
from shoal.scheduler import Scheduler

SETTINGS = Settings(grace=2.0, straggler_patience=3.0, vacancy_patience=5.0)
ITERATIONS = 3


@dataclass
class Process:
    """The true state of one attempt of a worker, whatever the controller believes."""

    id: WorkerId
    node: "Node"
    pid: int
    ignores_sigterm: bool
    calls_finished: int = 0
    presence: Presence = field(default_factory=Presence)
    order: StopWorker | None = None
    exit: Exit | None = None
    gave_up: bool = False


@dataclass
class Node:
    """A simulated node and its agent, with the reports that are on their way to the controller."""

    spec: NodeSpec
    connected: bool = False
    lost: bool = False
    draining: bool = False
    running: dict[WorkerId, Process] = field(default_factory=dict)
    reports: dict[WorkerId, WorkerReport] = field(default_factory=dict)  # as on its disk
    in_flight: deque[WorkerReport] = field(default_factory=deque)

    @property
    def is_usable(self):
        return self.connected and not self.draining


def random_node(rng, name, label):
    resources = Resources.of(rng.randint(1, 4), rng.randint(4, 8) << 30, rng.choice([0, 2, 4]))
    return NodeSpec(name=name, resources=resources, label=label)


def random_spec(rng, queues):
    mode = rng.choice(list(Mode))
    most = rng.randint(1, 5)
    return JobSpec(
        command=("train",),
        mode=mode,
        min_workers=rng.randint(1, most) if mode is Mode.ELASTIC else most,
        max_workers=most,
        nodes=rng.choice([None, rng.randint(1, min(most, 3))]) if mode is Mode.GANG else None,
        resources=Resources.of(rng.choice([0.5, 1, 1, 2]), 1 << 30, rng.choice([0, 0, 1])),
        queue=rng.choice(queues),
        node_label=rng.choice([None, None, None, LABEL]),
        priority=rng.randint(0, 2),
        time_limit=rng.choice([None, None, None, rng.uniform(0.5, 10)]),
        max_restarts=rng.choice([0, 1, 3]),
    )


class Simulation:
    """One seeded run of a cluster. Each `step` makes a random ordinary move or injects a fault."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.now = 0.0
        self._directory = tempfile.TemporaryDirectory()
        self.store = Store(Home(Path(self._directory.name)), durable=False)
        self._shape = random_shape(rng)
        self.policy = random_policy(rng, self._shape, SETTINGS.grace)
        self.leaves = [queue.path for queue in self.policy.root.walk() if queue.is_leaf]
        self.jobs_end = True  # if not, they run until they are stopped
        labels = {
            f"n{i}": rng.choice(["", "", LABEL]) if i else "" for i in range(rng.randint(2, 5))
        }
        self.nodes = {name: Node(random_node(rng, name, label)) for name, label in labels.items()}
        self.processes: dict[WorkerId, Process] = {}
        self.calls: dict[str, int] = {}  # how often each job's script calls `iterate`
        self.fired = Counter()
        self.trace = deque(maxlen=60)
        self.checker = Checker(self)
        self.moves = {self.deliver: 30, self.work: 60, self.reconnect: 4, self.submit: 5}
        self.moves[self.ask_questions] = 1
        # A fault returns whether it found anything to strike.
        faults = [
            self.crash,
            self.crash,
            self.fail_a_launch,
            self.raise_in_user_code,
            self.lose_touch,
            self.cancel,
            self.kill_node,
            self.cut_off_node,
            self.repeat_a_report,
            self.restart_controller,
            self.reload,
            self.relabel_node,
            self.drain_node,
            self.hold_or_release,
            self.requeue,
            self.update,
        ]
        self.faults = Counter()
        for fault in faults:
            self.faults[fault] += rng.uniform(0.2, 0.8)
        self._iterations = Counter()
        self._next_launch_fails = False
        self._start_controller()

    def step(self):
        self.now += self.rng.expovariate(30)
        choices = self.moves | dict(self.faults)
        (move,) = self.rng.choices(list(choices), list(choices.values()))
        if move() and move in self.faults:
            self.fired[move.__name__] += 1
            self.trace.append(f"{self.now:.2f} fault: {move.__name__}")
        for action in self._commit().actions:
            if self.nodes[action.node].connected:
                self._carry_out(self.nodes[action.node], action)

    def heal(self):
        """Stop injecting faults and submitting jobs, and start cancelling jobs that never fit."""
        self.faults.clear()
        del self.moves[self.submit]
        self._next_launch_fails = False
        for node in self.nodes.values():
            node.draining = False
            self._declare(node)
        for job in list(self.cluster.jobs):
            self._set_held(job, False)
        self.moves[self.cancel_the_impossible] = 1

    def close(self):
        self.store.close()
        self._directory.cleanup()

    @property
    def is_idle(self):
        return not self.cluster.jobs and not self._alive()

    def history(self):
        return "\n".join(map(str, self.trace))

    # The controller

    def _start_controller(self):
        self.cluster = Cluster(Scheduler(self.policy), SETTINGS)
        for node in self.nodes.values():
            self._disconnect(node)
        for reading in self.store.readings():
            self.cluster.meters.restore(reading)
        for job in self.store.unfinished_jobs():
            self.cluster.restore(job)

    def _commit(self):
        effects = self.cluster.advance(self.now)
        for job in effects.jobs:
            self.calls.setdefault(job, self.calls[base_id(job)])
        if effects.jobs:
            self.store.commit(effects)
        self.trace += [*effects.events, *effects.actions]
        self.checker.check(effects)
        return effects

    def _disconnect(self, node):
        node.connected = False
        node.in_flight.clear()
        self._declare(node)

    def _declare(self, node):
        self.cluster.set_node(node.spec, usable=node.is_usable)

    def _lose(self, node):
        self._disconnect(node)
        node.lost = True
        self.cluster.node_lost(self.now, node.spec.name, "silence")

    def _deliver_report(self, report):
        self.cluster.worker_reported(self.now, report.worker, report.pid, report.port, report.exit)

    # Agents

    def _carry_out(self, node, action):
        match action:
            case StartWorker(_, worker) if worker not in node.reports:
                self._launch(node, worker)
            case StartWorker(_, worker) | AdoptWorker(_, worker):
                unknown = WorkerReport(worker, exit=Exit(lost=True, reason="was not found"))
                self._report(node, node.reports.get(worker, unknown))
            case StopWorker(_, worker) if worker in node.running:
                node.running[worker].order = action

    def _launch(self, node, worker):
        self.checker.check_launch(worker)
        process = Process(worker, node, len(self.processes) + 1, self.rng.random() < 0.2)
        self.processes[worker] = process
        if self._next_launch_fails:
            self._next_launch_fails = False
            process.exit = Exit(code=127, never_started=True, reason="could not start")
            self._report(node, WorkerReport(worker, exit=process.exit))
        else:
            node.running[worker] = process
            port = 20_000 + process.pid if worker.slot == 0 else None
            self._report(node, WorkerReport(worker, process.pid, port))

    def _report(self, node, report):
        node.reports[report.worker] = report
        if node.connected:
            node.in_flight.append(report)

    def _end(self, process, ending):
        process.exit, node = ending, process.node
        del node.running[process.id]
        self._report(node, replace(node.reports[process.id], exit=ending))

    # Ordinary moves

    def submit(self):
        if len(self.cluster.jobs) >= 8:
            return
        spec = random_spec(self.rng, self.leaves)
        spec = replace(spec, grace=self.rng.choice([None, None, 0.0, 1.0, 4.0]))
        if self.jobs_end and spec.time_limit and self.rng.random() < 0.4:
            spec = replace(spec, on_time_limit=OnTimeLimit.REQUEUE, time_limit=spec.time_limit + 3)
        awaited = self._random_dependencies()
        spec = replace(spec, hold=self.rng.random() < 0.05, **awaited)
        if self.rng.random() < 0.15:
            spec = replace(spec, array=self.rng.choice(["0-1", "0-3%1", "1,5,9%2"]))
        user = self.rng.choice(USERS)
        try:
            job = self.cluster.submit(self.now, self.store.last_job_number() + 1, user, spec)
        except JobRejected:
            return
        others = [self.cluster.jobs.get(i) or self.store.job(i) for (i,) in awaited.values()]
        self.cluster.await_jobs(self.now, job, others)
        self.calls[job.id] = 0 if spec.mode is Mode.INDEPENDENT else self.rng.randint(0, 2)

    def _random_dependencies(self):
        """Return some conditions on recent jobs, ended or not, as fields of a spec."""
        last = self.store.last_job_number()
        return {
            condition.value: (str(self.rng.randint(max(1, last - 5), last)),)
            for condition in (Condition.SUCCESS, Condition.END, Condition.FAILURE)
            if last and self.rng.random() < 0.12
        }

    def cancel_the_impossible(self):
        for job in list(self.cluster.jobs):
            if self.cluster.scheduler.explain(job, self.now).reason == "never_fits":
                self.checker.cancelled.add(job)
                self.cluster.cancel(self.now, job, "cancelled")

    def ask_questions(self):
        """Query the scheduler as users do. The answers must be consistent and change nothing."""
        self.checker.check_answers(self.cluster.scheduler)

    def deliver(self):
        if node := self._pick(node for node in self.nodes.values() if node.in_flight):
            self._deliver_report(node.in_flight.popleft())

    def reconnect(self):
        if node := self._pick(node for node in self.nodes.values() if not node.connected):
            node.connected, node.lost = True, False
            self._declare(node)
            given_up = self.cluster.given_up_on(node.spec.name)
            self.cluster.node_connected(self.now, node.spec.name, list(node.running))
            for worker in given_up:
                if worker in node.reports:
                    self._deliver_report(node.reports[worker])

    def work(self):
        if not (process := self._pick(self._alive())):
            return
        order = process.order
        if order and self.now >= order.kill_at:
            self._end(process, Exit(signal=9, signalled=True))
        elif order and self.now >= order.term_at and not process.ignores_sigterm:
            self._end(process, Exit(signal=15, signalled=True))
        elif process.calls_finished == self.calls[process.id.job]:
            if self.jobs_end and self.rng.random() < 0.4:
                self._end(process, Exit(code=0))
        elif not self.cluster.find(process.id):
            self.checker.check_stale_worker(process)
        elif process.node.connected:
            self._iterate(process)

    def _iterate(self, process):
        """Send the controller what a worker inside `shoal.iterate` would send next."""
        view, call = self.cluster.view(process.id.job), process.calls_finished
        slot, presence = process.id.slot, process.presence
        members = [WorkerId(process.id.job, m.slot, m.attempt) for m in view.members]
        if view.call > call:
            process.calls_finished += 1
        elif presence.left:
            self._end(process, Exit(code=0))
        elif slot in view.leaving:
            if view.saver == slot:
                self._checkpoint(process, None)
            self._report_presence(process, replace(presence, left=True))
        elif presence.call != call:
            self._report_presence(process, Presence(call=call))
        elif presence.ready is None:
            self._report_presence(
                process, replace(presence, ready=Address("host", process.pid, "m"))
            )
        elif process.id in members and not presence.holds_state:
            self._report_presence(process, replace(presence, holds_state=True))
        elif process.id in members and not any(self.processes[m].exit for m in members):
            self._finish_iteration(process, view)

    def _finish_iteration(self, process, view):
        key = process.id.job, view.call
        rounds = self._iterations[key] = min(self._iterations[key] + self.jobs_end, ITERATIONS)
        progress = Progress(
            call=view.call, rounds=rounds, iterations=ITERATIONS, workers=len(view.members)
        )
        self.cluster.from_workers.worker_advanced(process.id, progress)
        if rounds == ITERATIONS:
            self._checkpoint(
                process, Commit(rounds=rounds, generation=view.generation, leader=process.id.slot)
            )
        elif self.rng.random() < 0.3:
            self._checkpoint(process, None)

    def _report_presence(self, process, presence):
        process.presence = presence
        self.cluster.from_workers.worker_present(self.now, process.id, presence)

    def _checkpoint(self, process, commit):
        job, call = process.id.job, process.calls_finished
        rounds = self._iterations[job, call]
        if self.cluster.from_workers.accepts_checkpoint(
            process.id, call, rounds, commit is not None
        ):
            self.cluster.from_workers.saved(self.now, job, rounds, commit)
            self.checker.seen["commit" if commit else "checkpoint"] += 1

    # Faults

    def crash(self):
        if process := self._pick(self._alive()):
            self._end(process, self.rng.choice([Exit(code=1), Exit(signal=9)]))
        return process

    def fail_a_launch(self):
        self._next_launch_fails = self.rng.random() < 0.3
        return self._next_launch_fails

    def raise_in_user_code(self):
        if process := self._pick(p for p in self._alive() if p.presence.holds_state):
            process.gave_up = True
            self.cluster.from_workers.worker_gave_up(
                self.now, process.id, "map raised", "Traceback"
            )
        return process

    def lose_touch(self):
        """Have all of a job's training workers report that they cannot reach each other."""
        if job := self._pick(job for job in self.cluster.jobs.values() if job.group.members):
            stuck = job.group.generation
            for member in job.group.members:
                process = self.processes[WorkerId(job.id, member.slot, member.attempt)]
                self._report_presence(
                    process, replace(process.presence, stuck=stuck, trouble="refused")
                )
        return job

    def cancel(self):
        if job := self.rng.random() < 0.5 and self._pick(self.cluster.jobs):
            self.checker.cancelled.add(job)
            self.cluster.cancel(self.now, job, "cancelled", self.rng.choice([None, 0.0]))
        return job

    def hold_or_release(self):
        held = self._pick(job.id for job in self.cluster.jobs.values() if job.is_held)
        if job := held or self._pick(self.cluster.jobs):
            self._set_held(job, not held)
        return job

    def _set_held(self, job, is_held):
        self.cluster.control.set_held(self.now, job, is_held, "ana")

    def requeue(self):
        if job := self._pick(self.cluster.jobs):
            self.cluster.control.requeue(self.now, job, "ana")
        return job

    def update(self):
        rng = self.rng
        if job := self._pick(job for job in self.cluster.jobs.values() if not job.is_ending):
            changes = rng.choice(
                [
                    Changes(priority=rng.randint(0, 2), name="renamed"),
                    Changes(time_limit=rng.uniform(4, 10)),
                    Changes(queue=rng.choice(self.leaves)),
                ]
            )
            try:
                self.cluster.control.update(self.now, job.id, changes, "ana")
            except (Forbidden, JobRejected):
                return None
        return job

    def kill_node(self):
        """Kill a node's agent and workers. The agent may be back before the controller notices."""
        if node := self._pick(node for node in self.nodes.values() if node.running):
            self._disconnect(node)
            for process in list(node.running.values()):
                self._end(process, Exit(lost=True, reason="ended with its node's agent"))
            if self.rng.random() < 0.7:
                self._lose(node)
        return node

    def cut_off_node(self):
        """Disconnect a node, so that its workers count as lost although they keep running."""
        if node := self._pick(node for node in self.nodes.values() if not node.lost):
            self._lose(node)
        return node

    def repeat_a_report(self):
        """Deliver a recent worker report again or early, at times without its exit."""
        reports = [r for node in self.nodes.values() for r in list(node.reports.values())[-5:]]
        if report := self._pick(reports):
            self._deliver_report(self.rng.choice([report, replace(report, exit=None)]))
        return report

    def restart_controller(self):
        """Restart the controller after a database commit, before that commit's orders are sent."""
        self.deliver()
        self._commit()
        self.checker.check_stored(self.store.unfinished_jobs())
        self._start_controller()
        return True

    def reload(self):
        self.policy = random_policy(self.rng, self._shape, SETTINGS.grace)
        self.cluster.configure(self.policy)
        return True

    def relabel_node(self):
        node = self._pick(list(self.nodes.values())[1:])
        node.spec = replace(node.spec, label=self.rng.choice(["", "", LABEL]))
        self._declare(node)
        return node

    def drain_node(self):
        """Drain a node, or resume one that is being drained."""
        drained = self._pick(node for node in self.nodes.values() if node.draining)
        node = drained or self._pick(self.nodes.values())
        node.draining = not drained
        self._declare(node)
        if node.draining:
            self.cluster.evict(self.now, node.spec.name, force=self.rng.random() < 0.5)
        return node

    def _alive(self):
        return [process for node in self.nodes.values() for process in node.running.values()]

    def _pick(self, candidates):
        candidates = list(candidates)
        return self.rng.choice(candidates) if candidates else None
