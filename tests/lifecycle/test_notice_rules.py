"""The state machine's rules for notice, and the callers' agreement under random schedules."""

import math
import random

import pytest
from lifecycle.test_rules import OneJob

from shoal.lifecycle import StopWorker, notice
from shoal.records.notice import Caller, Notice
from shoal.training.notice.caller import CallCounter

REPORTS = {
    "heeds": Caller(pid=1),
    "is-told": Caller(pid=1, was_told=True),
    "requeues": Caller(pid=1, requeues=True),
}


class HeedingJob(OneJob):
    def _do(self, *words):
        if words[-1] in REPORTS:
            self.cluster.from_workers.worker_called(
                self.now, self.worker(words[0]), REPORTS[words[-1]]
            )
        elif words[-1] == "is-emptied":
            self.cluster.evict(self.now, words[0], force=True)
        else:
            super()._do(*words)

    def sigterms(self):
        stops = [action for action in self.actions if isinstance(action, StopWorker)]
        return {stop.worker.slot: stop.term_at for stop in stops}

    def agree(self, callers):
        return self.cluster.from_workers.agree_to_stop(self.now, self.job.id, callers, 0.0)

    def decisions(self):
        return [worker.stop_at_call for worker in self.job.workers.values()]


@pytest.mark.parametrize(
    ("mode", "script", "sigterms"),
    [
        ("gang", "0 heeds, n0 is-emptied", {0: 13.5, 1: 0}),
        ("gang", "0 heeds, 1 heeds, cancel", {0: 13.5, 1: 13.5}),
        ("gang", "0 heeds, 1 heeds, n0 is-emptied, 1 crashes", {0: 13.5, 1: 13.5}),
        ("gang", "0 heeds, 1 heeds, n0 is-emptied, n1 goes", {0: 13.5, 1: 13.5}),
        ("gang", "0 heeds, 1 heeds, 1 crashes", {0: 0.5}),
        ("gang", "1 requeues, 1 crashes", {0: 13.5, 1: 13.5}),
        ("gang", "n0 drains", {}),
        ("gang", "0 heeds, 1 heeds, n0 drains", {0: 13.5, 1: 13.5}),
        ("gang", "n0 drains, 1 heeds, wait 1, 0 heeds", {0: 14.5, 1: 14.5}),
        ("gang", "n0 drains, n0 returns, 0 heeds", {}),
        ("independent", "0 heeds, n0 drains, n1 drains", {0: 13.5}),
        ("independent", "1 requeues", {1: 13.5}),
        ("elastic", "0 loads, 1 loads, cancel", {0: 0, 1: 0}),
        ("elastic", "0 loads, 1 loads, 0 heeds, n0 drains", {0: 15, 1: 15}),
    ],
)
def test_when_sigterm_comes(mode, script, sigterms):
    assert HeedingJob(workers=2, mode=mode).play(script).sigterms() == sigterms


@pytest.mark.parametrize("mode", ["gang", "elastic", "independent"])
@pytest.mark.parametrize(
    ("script", "state", "starts"),
    [
        ("0 heeds, n0 drains, 0 succeeds", "succeeded", 1),
        ("0 heeds, n0 drains, 0 is-told, 0 succeeds", "running", 2),
        ("n0 is-emptied, 0 obeys-with-0", "running", 2),
        ("0 heeds, n0 drains, 0 is-told, 0 succeeds, 0 succeeds", "succeeded", 2),
        ("wait 5, 0 requeues, 0 succeeds", "running", 2),
        ("wait 5, 0 requeues, 0 crashes", "running", 2),
        ("0 heeds, cancel, 0 requeues, 0 succeeds", "cancelled", 1),
        ("0 heeds, wait 100, 0 requeues, 0 succeeds", "failed", 1),
    ],
)
def test_what_an_exit_means(mode, script, state, starts):
    job = HeedingJob(workers=1, mode=mode, time_limit=100).play(script).job
    assert (job.state, job.workers[0].starts, job.workers[0].failures) == (state, starts, 0)


def test_a_job_that_requeues_as_it_begins_waits_longer_each_time():
    run, waits = HeedingJob(workers=1), []
    for _ in range(10):
        run.play("0 requeues, 0 crashes")
        waits.append(run.job.workers[0].start_at - run.now)
        run.play(f"wait {waits[-1] + 0.001}")
    assert waits[:3] == pytest.approx([0.05, 0.1, 0.2])
    assert waits[-1] == pytest.approx(10)


@pytest.mark.parametrize("mode", ["gang", "elastic"])
def test_training_is_not_told_since_it_leaves_by_itself(mode):
    job = HeedingJob(workers=2, mode=mode).play("0 loads, 1 loads, 0 heeds, n0 drains").job
    assert not notice.is_given(job.workers[0])


@pytest.mark.parametrize(("then", "decisions"), [("wait 5", [9, 9]), ("1 crashes", [8, None])])
def test_the_wait_for_a_silent_rank_ends(then, decisions):
    run = HeedingJob(workers=2).play("0 heeds, 1 heeds, cancel")
    callers = {0: {1: Caller(pid=1, promised=7)}, 1: {2: Caller(pid=2)}}
    assert (run.agree(callers), run.decisions()) == (5, [None, None])
    assert (run.play(then).agree(callers), run.decisions()) == (math.inf, decisions)


@pytest.mark.parametrize("seed", range(200))
def test_all_callers_get_true_from_the_same_call_on(seed):
    """Callers run at any pace, messages come late, and a restart loses them and all reports."""
    rng = random.Random(seed)
    size, processes = rng.randint(1, 3), rng.randint(1, 3)
    run = HeedingJob(workers=size)
    names = [(slot, pid) for slot in range(size) for pid in range(processes)]
    counters = {name: CallCounter(Caller(pid=name[1], processes=processes)) for name in names}
    answers = {name: [] for name in names}
    reports, in_flight = {}, {name: [] for name in names}
    notice_at = rng.randrange(60)
    for turn in range(20_000):
        slot, pid = name = rng.choice(names)
        counter, worker, chance = counters[name], run.job.workers[slot], rng.random()
        if turn == notice_at:
            run.play("cancel")
        elif chance < 0.01:
            reports, in_flight = {}, {name: [] for name in names}
        elif chance < 0.4 and counter.may_answer:
            answers[name].append(counter.answer())
        elif 0.4 <= chance < 0.7 and answers[name]:
            reports.setdefault(slot, {})[pid] = counter.report
            run.agree(reports)
            is_given = notice.is_given(worker)
            in_flight[name].append(Notice(is_given=is_given, stop_at_call=worker.stop_at_call))
        elif in_flight[name]:
            counter.hear(in_flight[name].pop(0))
        if all(True in each for each in answers.values()):
            break
    assert len({each.index(True) for each in answers.values()}) == 1
    assert all(each == sorted(each) for each in answers.values())
