"""The rules of batch jobs: who runs the command, what ends or requeues one, and its signals."""

import random

import pytest
from lifecycle.test_rules import ENDINGS, OneJob, summarize

from shoal.errors import InvalidArgument
from shoal.lifecycle import Cluster, Settings, SignalWorker, StartWorker, StopWorker, eviction
from shoal.records.batch import MAX_SCRIPT_BYTES, LimitSignal, SignalTarget
from shoal.records.jobs import Exit, JobSpec, Mode, OnTimeLimit
from shoal.records.notice import Caller
from shoal.scheduler import Scheduler


class BatchJob(OneJob):
    """A batch job on nodes of 1 CPU each, with a limit of 100 s and a grace of 15 s."""

    def __init__(self, workers=2, **fields):
        self.now, self.events, self.actions = 0.0, [], []
        self.cluster = Cluster(Scheduler(), Settings(15, 30, 60))
        for index in range(3):
            self._set_node(f"n{index}", usable=True)
        size = {"min_workers": workers, "max_workers": workers, "nodes": workers}
        spec = JobSpec(command=("x",), is_batch=True, time_limit=100, **size, **fields)
        self.job = self.cluster.submit(0.0, 1, "ana", spec)
        self._advance()

    def _do(self, *words):
        cluster, now = self.cluster, self.now
        match words:
            case ("requeue",):
                cluster.control.requeue(now, self.job.id, "ana")
            case ("preempt",):
                victims = list(self.job.holding.values())
                eviction.evict(cluster._table.at(now), self.job, victims, "was preempted")
            case slot, "loses-its-node":
                super()._do(self.job.workers[int(slot)].node, "goes")
            case slot, "overflows":
                ending = Exit(signal=9, reason="used too much", out_of_memory=True)
                cluster.worker_reported(now, self.worker(slot), 7, None, ending)
            case slot, "heeds":
                cluster.from_workers.worker_called(now, self.worker(slot), Caller(pid=7))
            case _:
                super()._do(*words)

    def sent(self, kind):
        return [action for action in self.actions if isinstance(action, kind)]


def test_the_command_starts_once_the_other_nodes_are_held():
    assert summarize(BatchJob(3).events).endswith("1 started, 2 started, 0 started")


@pytest.mark.parametrize(
    ("script", "state", "cause", "code"),
    [
        ("0 succeeds, 1 obeys", "succeeded", None, 0),
        ("0 crashes, 1 obeys", "failed", None, 3),
        ("0 overflows, 1 obeys", "failed", "memory", None),
        ("1 overflows, 0 obeys", "failed", "memory", None),
        ("wait 100, 0 obeys-with-0, 1 obeys", "failed", "time_limit", 0),
        ("wait 100, 1 obeys, 0 succeeds", "failed", "time_limit", 0),
        ("wait 99, 0 succeeds, wait 5, 1 obeys", "succeeded", None, 0),
        ("wait 99, 0 crashes, wait 5, 1 obeys", "failed", None, 3),
        ("0 succeeds, 1 loses-its-node", "succeeded", None, 0),
        ("preempt, cancel, 0 obeys, 1 obeys", "cancelled", None, None),
    ],
)
def test_how_a_job_ends(script, state, cause, code):
    job = BatchJob().play(script).job
    assert (job.state, job.cause, job.exit.code, job.requeues) == (state, cause, code, 0)


@pytest.mark.parametrize(
    ("workers", "script", "cause"),
    [
        (1, "requeue, 0 succeeds", None),
        (1, "requeue, 0 crashes", None),
        (1, "requeue, preempt, 0 succeeds", None),
        (2, "wait 99, requeue, 0 crashes, wait 5, 1 obeys", None),
        (1, "preempt, 0 obeys-with-0", "preempted"),
        (2, "preempt, 0 succeeds, 1 obeys", "preempted"),
        (2, "1 loses-its-node, 0 succeeds", "node_lost"),
        (2, "0 loses-its-node, 1 obeys", "node_lost"),
        (2, "0 crashes, 1 loses-its-node", "node_lost"),
    ],
)
def test_a_requeue_voids_the_exit_and_runs_the_command_again(workers, script, cause):
    one = BatchJob(workers).play(f"{script}, wait 1")
    job = one.job
    assert (job.state, job.exit, job.failure, job.cause) == ("running", None, None, None)
    assert [run.cause for run in job.past_runs] == [cause]
    assert (job.requeues, job.workers[0].starts, job.timed_out) == (1, 2, False)


def test_a_command_that_finished_before_its_preemption_reached_it_does_not_run_again():
    assert BatchJob(1).play("preempt, 0 succeeds").job.state == "succeeded"


@pytest.mark.parametrize(
    ("script", "cause"),
    [("preempt, 0 obeys, 1 obeys", "preempted"), ("1 loses-its-node, 0 obeys", "node_lost")],
)
def test_a_job_that_may_not_be_requeued_fails_instead(script, cause):
    job = BatchJob(may_requeue=False).play(script).job
    assert (job.state, job.cause) == ("failed", cause)
    assert "it may not be requeued" in job.reason


def test_a_job_hears_that_its_requeue_was_accepted_before_sigterm():
    assert {stop.term_at for stop in BatchJob().play("requeue").sent(StopWorker)} == {1}


def test_steps_keep_the_grace_of_a_stop_but_get_little_after_the_commands_own_end():
    assert BatchJob().play("cancel, 0 obeys").job.workers[1].stopping.kill_at == 15
    assert BatchJob().play("0 crashes").job.workers[1].stopping.kill_at == 2


def test_one_caller_of_should_stop_holds_sigterm_back_from_every_node():
    stops = BatchJob().play("1 heeds, preempt").sent(StopWorker)
    assert [stop.term_at for stop in stops] == [13.5, 13.5]


@pytest.mark.parametrize(
    ("target", "reached"),
    [
        ("steps", {0: "steps", 1: "steps"}),
        ("shell", {0: "shell"}),
        ("all", {0: "all", 1: "steps"}),
    ],
)
def test_the_signal_before_the_limit_comes_once_in_each_run(target, reached):
    one = BatchJob(limit_signal=LimitSignal(10, 30, SignalTarget(target)))
    for _ in range(2):
        assert not one.play("wait 69").sent(SignalWorker)
        signals = one.play("wait 1, wait 1, 0 heeds").sent(SignalWorker)
        assert sorted((s.worker.slot, s.target) for s in signals) == list(reached.items())
        one.play("requeue, 0 obeys, 1 obeys").actions.clear()


def test_a_signal_that_is_due_before_the_start_leaves_time_to_install_a_handler():
    one = BatchJob(1, limit_signal=LimitSignal(10, 120))
    assert not one.play("wait 29").sent(SignalWorker)
    assert len(one.play("wait 1").sent(SignalWorker)) == 1


@pytest.mark.parametrize("seed", range(60))
def test_any_history_leaves_a_job_that_can_finish(seed):
    rng = random.Random(seed)
    one = BatchJob(rng.randint(1, 3), may_requeue=rng.random() < 0.8, max_restarts=seed % 2)
    job = one.job
    for _ in range(25):
        if job.state.is_final:
            break
        live = [worker for worker in job.holding.values() if worker.has_process]
        moves = ["wait 1", "wait 30"] + ["requeue", "preempt"] * bool(live)
        for worker in live:
            moves += [f"{worker.slot} obeys"] * 4 * bool(worker.stopping)
            moves.append(f"{worker.slot} loses-its-node, {worker.node} returns")
            moves += [f"0 {rng.choice(list(ENDINGS)[:2])}"] * (worker.slot == 0)
        one.play(rng.choice(moves))
    for _ in range(20):
        if not job.state.is_final:
            live = [w for _, w in sorted(job.holding.items()) if w.has_process]
            ends = [f"{w.slot} obeys" for w in live if w.stopping] or ["0 succeeds"] * bool(live)
            one.play([*ends, "wait 11"][0])
    assert job.state.is_final
    assert not job.holding
    assert (job.state == "succeeded") <= (job.exit is not None and job.exit.code == 0)
    starts = [action.worker for action in one.sent(StartWorker)]
    assert len(set(starts)) == len(starts)
    assert job.spec.may_requeue or not job.requeues


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"script": b"#" * (MAX_SCRIPT_BYTES + 1)}, "larger than 4"),
        ({"annotations": dict.fromkeys(map(str, range(65)), "")}, "at most 64 annotations"),
        ({"annotations": {"a": "b" * (1 << 18)}}, "at most 64 annotations"),
        ({"is_batch": True, "mode": Mode.ELASTIC}, "is a gang"),
        ({"may_requeue": False, "on_time_limit": OnTimeLimit.REQUEUE}, "may be requeued"),
    ],
)
def test_an_invalid_spec_is_refused(fields, message):
    with pytest.raises(InvalidArgument, match=message):
        JobSpec(command=("x",), **fields)
