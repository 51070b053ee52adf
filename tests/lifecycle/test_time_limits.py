"""A job's own grace in each of its stops, and what happens at its time limit."""

import msgspec
import pytest
from lifecycle.test_rules import ENDINGS, OneJob
from support.scheduling import policy, queue

from shoal.lifecycle import Cluster, Settings, StopWorker
from shoal.records.nodes import NodeSpec
from shoal.records.notice import Caller
from shoal.resources import Resources
from shoal.scheduler import Scheduler
from shoal.submit.submission import describe_job

MODES = ["gang", "elastic", "independent"]


def kill_times(one):
    return {action.kill_at for action in one.actions if isinstance(action, StopWorker)}


@pytest.mark.parametrize(
    ("script", "mode"),
    [
        ("wait 100", "gang"),
        ("wait 99, cancel", "gang"),
        ("wait 99, 1 crashes", "gang"),
        ("wait 99, n0 goes", "gang"),
        ("wait 99, n0 drains", "elastic"),
    ],
)
def test_every_stop_gives_the_job_its_own_grace(script, mode):
    one = OneJob(workers=2, mode=mode, grace=7, time_limit=100).play(script)
    assert max(kill_times(one)) == one.now + 7


@pytest.mark.parametrize("mode", MODES)
def test_a_job_crosses_any_number_of_limits_and_spends_no_restart(mode):
    one = OneJob(workers=2, mode=mode, max_restarts=0, time_limit=100, on_time_limit="requeue")
    for _ in range(5):
        one.actions.clear()
        start = one.job.started_at
        assert not kill_times(one.play("wait 84"))
        assert kill_times(one.play("wait 1")) == {start + 100}
        one.play("0 obeys-with-0 after 2, 1 obeys")
        assert one.job.started_at == one.now
    assert one.play("0 succeeds, 1 succeeds").job.state == "succeeded"
    assert [(w.starts, w.failures) for w in one.job.workers.values()] == [(6, 0)] * 2


def test_a_job_with_a_limit_below_its_grace_works_for_half_of_the_limit():
    one = OneJob(time_limit=10, on_time_limit="requeue")
    assert not kill_times(one.play("wait 4"))
    assert kill_times(one.play("wait 1")) == {20}


@pytest.mark.parametrize("mode", MODES)
def test_a_job_that_finishes_untold_in_its_last_grace_succeeds(mode):
    one = OneJob(mode=mode, time_limit=100, on_time_limit="requeue")
    assert one.play("wait 90, 0 succeeds").job.state == "succeeded"


def test_a_reload_moves_the_notice_of_a_running_job():
    one = OneJob(grace=15, time_limit=100, on_time_limit="requeue")
    one.cluster.configure(policy(queue("default", max_grace=5)))
    assert not kill_times(one.play("wait 90"))
    one.cluster.configure(policy(queue("default", max_grace=20)))
    assert kill_times(one.play("wait 0")) == {105}


def test_only_a_job_with_a_checkpoint_is_told_to_resume():
    plain = OneJob(time_limit=100).play("wait 100, 0 obeys").job
    trained = OneJob(time_limit=100).play("0 loads, 0 commits, wait 100, 0 obeys").job
    assert plain.reason.endswith("(raise --time-limit)")
    assert trained.reason.endswith("submit it again with --resume 1")


class OneSlot(OneJob):
    """Jobs that share one CPU, and are queued again at their limit of 100 s."""

    def __init__(self, **flags):
        self.flags = {"time_limit": 100, "on_time_limit": "requeue", **flags}
        super().__init__(nodes=1, **self.flags)

    def submit(self):
        spec = describe_job(["train"], **self.flags)
        self.cluster.submit(self.now, len(self.cluster.jobs) + 1, "ana", spec)

    def running(self):
        (job,) = [job for job in self.cluster.jobs.values() if job.holding]
        return job

    def end_run(self):
        job = self.running()
        self.cluster.worker_reported(self.now, job.id_of(job.workers[0]), 7, None, ENDINGS["obeys"])
        self.play("wait 0")
        return job.id

    def restart_controller(self):
        jobs = [
            msgspec.convert(msgspec.to_builtins(j), type(j)) for j in self.cluster.jobs.values()
        ]
        self.cluster = Cluster(Scheduler(), Settings(15, 30, 60))
        self.cluster.set_node(NodeSpec(name="n0", resources=Resources.of(1)), usable=True)
        for job in jobs:
            self.cluster.restore(job)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("restarts", [False, True])
def test_jobs_that_are_requeued_at_their_limits_take_turns(mode, restarts):
    slot, ran = OneSlot(mode=mode), ""
    slot.submit()
    for run in range(8):
        slot.play("wait 90")
        if run == 2:
            slot.submit()  # in the grace of job 1, while job 2 waits
        if restarts:
            slot.restart_controller()
        ran += slot.end_run()
    assert ran == "12123123"


@pytest.mark.parametrize(("is_evicted", "next_job"), [(True, "1"), (False, "2")])
def test_a_job_keeps_its_place_if_evicted_but_not_if_it_requeues_itself(is_evicted, next_job):
    slot = OneSlot().play("wait 5")
    slot.submit()
    if is_evicted:
        slot.cluster.evict(slot.now, "n0", force=True)
    slot.cluster.from_workers.worker_called(slot.now, slot.worker(0), Caller(pid=1, requeues=True))
    slot.end_run()
    assert slot.running().id == next_job


def test_a_job_that_saves_by_itself_is_told_how_to_go_on():
    job = OneJob(time_limit=100, notice_signal="USR1").play("wait 100, 0 obeys-with-0").job
    assert job.state == "failed"
    assert job.reason.endswith("run it again, or add --on-time-limit requeue")
