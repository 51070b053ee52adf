"""Dependencies, holds and the other orders for submitted jobs, on a real cluster."""

import subprocess

import numpy as np
import psutil
import pytest
from support.cli import TIMEOUT, shoal_run, wait_until
from support.cluster import cluster_up

from shoal.errors import Forbidden, InvalidArgument, JobRejected, NotFound

CONFIG = """
[nodes.n0]
cpus = 4
memory = "4G"

[queues.default]
capacity = 50
max_priority = 5

[queues.short]
capacity = 50
max_time_limit = "1h"
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with cluster_up(tmp_path_factory.mktemp("control"), CONFIG) as cluster:
        yield cluster


def test_a_chain_and_a_wait_for_it_go_through_a_kill_of_the_controller(cluster):
    first = cluster.ok("submit", "--hold", "--", "sh", "-c", "echo first >> order").strip()
    sweep = cluster.submit("echo element >> order", array="0-2", after=first)
    last = cluster.ok("submit", "--after", sweep, "--", "sh", "-c", "echo last >> order").strip()
    rescue = cluster.submit("echo rescue >> order", after_failure=f"{sweep}_2")
    status = cluster.json("status", first)
    assert (status["state"], status["held"]) == ("queued", True)
    assert cluster.json("status", last)["waits_for"] == [{"condition": "after", "job": sweep}]
    assert cluster.ok("why", last) == f"It waits for job {sweep} to succeed.\n"

    with cluster.popen("wait", first, last, stderr=subprocess.PIPE, text=True) as waiting:
        wait_until(lambda: waiting.pid in [each.pid for each in psutil.net_connections()])
        assert cluster.client.why(first).reason == "held"
        cluster.client.wait(cluster.submit("true"), TIMEOUT)  # by now it has had an answer
        cluster.restart()
        assert cluster.client.why(f"{sweep}_1").reason == "dependency"
        cluster.ok("release", first)
        assert waiting.wait(TIMEOUT) == 0, waiting.stderr.read()
    order = (cluster.directory / "order").read_text().split()
    assert order == ["first", "element", "element", "element", "last"]
    reason = f"cancelled because it waited for job {sweep}_2 to fail, and that succeeded"
    assert cluster.client_of("eve").status(rescue).reason == reason
    assert reason in cluster.refused("wait", last, rescue, first)


def test_a_dependency_on_an_ended_job_is_decided_at_once_and_on_an_unknown_one_refused(cluster):
    failed = cluster.wait(cluster.submit("false")).id
    assert cluster.client.status(cluster.submit("true", after=failed)).state == "cancelled"
    assert cluster.wait(cluster.submit("true", after_failure=failed)).state == "succeeded"
    for unknown in ("9999", f"{failed}_1", "train", ""):
        with pytest.raises(JobRejected, match="--after-any names an unknown job"):
            cluster.submit("true", after_any=[failed, unknown])
    with pytest.raises(InvalidArgument, match="at most 1000 dependencies"):
        cluster.submit("true", after=range(1, 1002))


def test_only_those_who_may_cancel_a_job_may_change_it(cluster):
    ana, eve = cluster.client_of("ana"), cluster.client_of("eve")
    hers = cluster.submit("true", client=ana, hold=True, name="twin")
    own = cluster.submit("true", client=eve, hold=True, name="twin")
    for order in (eve.hold, eve.release, eve.requeue, eve.cancel):
        with pytest.raises(Forbidden):
            order(own, hers)
        with pytest.raises(NotFound):
            order([own, 9999])
        with pytest.raises((NotFound, InvalidArgument)):
            order("\udcff")  # as a shell passes a byte that is not UTF-8
    with pytest.raises(Forbidden):
        eve.update(hers, name="mine")
    assert [event.type for event in eve.events(own)] == ["job_submitted"]
    assert eve.cancel(name="twin").jobs == [own]
    assert eve.cancel(state="queued").jobs == cluster.client.cancel(mine=True).jobs == []
    assert "say which jobs" in cluster.refused("cancel")
    assert cluster.ok("cancel", "--name", "twin", "--queue", "default") == f"{hers}\n"
    with pytest.raises(InvalidArgument, match="has ended as cancelled"):
        ana.release(hers)


def test_a_cancel_of_one_job_takes_and_returns_what_it_did_in_the_first_release(cluster):
    job = cluster.submit("true", hold=True)
    assert cluster.client.cancel(np.int64(job)) is None
    assert cluster.wait(job).state == "cancelled"
    assert cluster.client.cancel(job=job) is None
    assert "already" in cluster.shoal("cancel", job).stderr


def test_an_update_passes_admission_and_is_stored(cluster):
    ana = cluster.client_of("ana")
    job = cluster.submit("true", client=ana, hold=True, array="0-3")
    with pytest.raises(Forbidden, match="allows at most 5"):
        ana.update(job, priority=6)
    with pytest.raises(JobRejected, match="allows at most 1h"):
        ana.update(job, queue="short", time_limit="2h")
    with pytest.raises(InvalidArgument, match="--name may have"):
        ana.update(job, name="x" * 201)
    assert "nothing to change" in cluster.refused("update", job)
    cluster.ok("update", job, "--priority", 9, "--name", "sweep")
    ana.update(f"{job}_2", time_limit="5m")
    cluster.restart()
    for each, limit in ((job, None), (f"{job}_1", None), (f"{job}_2", 300)):
        found = cluster.client.status(each)
        assert (found.priority, found.name, found.time_limit) == (9, "sweep", limit)
    cluster.client.release(job)
    assert cluster.wait(job).state == "succeeded"


def test_a_requeue_gives_notice_and_spends_no_restart(cluster):
    script = "trap 'echo notice; exit 0' USR1; echo began; while :; do sleep 0.05; done"
    job = cluster.submit(script, notice_signal="USR1")
    wait_until(lambda: "began" in cluster.client.logs(job))
    cluster.ok("hold", job)
    cluster.ok("requeue", job)
    wait_until(lambda: cluster.client.why(job).reason == "held")
    cluster.client.release(job)
    wait_until(lambda: cluster.client.logs(job).split() == ["began", "notice", "began"])
    assert cluster.client.status(job).workers[0].failures == 0
    cluster.client.cancel(job)
    assert cluster.wait(job).state == "cancelled"


def test_a_wait_for_several_jobs_gives_up_at_its_timeout_or_a_wrong_id(cluster):
    ended, held = cluster.submit("true"), cluster.submit("true", hold=True)
    assert "still queued after 0.1s" in cluster.refused("wait", held, ended, "--timeout", "0.1")
    assert "no job '9999'" in cluster.refused("wait", held, 9999)
    cluster.client.cancel(held)


def test_a_cancel_by_state_spares_an_arrays_running_elements(cluster):
    job = cluster.submit("until [ -e go ]; do sleep 0.05; done", array="0-499%1")
    cluster.await_running(f"{job}_0")
    assert cluster.client.cancel(job, state="queued").jobs == [job]
    (cluster.directory / "go").touch()
    ended = cluster.wait(job)
    assert ended.state == "cancelled"
    assert [each.state for each in ended.elements] == ["succeeded"] + ["cancelled"] * 499


def test_a_hold_is_refused_where_nobody_could_release_it(tmp_path):
    run = shoal_run("--hold", "--", "true", cwd=tmp_path)
    assert run.code != 0
    assert "--hold needs a cluster" in run.stderr
