"""Real jobs of two ranks on Gloo, with their own checkpoints, lose no step to a preemption."""

import sys
from pathlib import Path

import pytest
from support import heeding
from support.cli import wait_until

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]

CONFIG = """
    [queues.owner]
    capacity = 100
    [queues.borrower]
    capacity = 0
    [preemption]
    interval = "0.1s"
    grace = "10m"
    [nodes.n]
    cpus = 2
"""


def run_preempted(up, script, dies_at=None):
    """Preempt a job at each of its stops. Return its folder, and that of an undisturbed run."""
    cluster = up(CONFIG)
    client, tests = cluster.client, Path(heeding.__file__).parents[1]
    folder, calm = cluster.directory / "disturbed", cluster.directory / "calm"
    command = f"PYTHONPATH={tests} exec {sys.executable} -m support.{script} disturbed calm"
    job = cluster.submit(command, workers=2, queue="borrower")

    def is_at(step):
        assert client.status(job).state in ("queued", "running"), client.logs(job)
        return len(list(folder.glob(f"at-{step}-*"))) == 2

    for step in heeding.STOPS:
        wait_until(lambda step=step: is_at(step), 120)
        if step == dies_at:
            (folder / "die").touch()
        assert cluster.wait(cluster.submit("true", queue="owner", cpus=2)).state == "succeeded"
    status = client.wait(job, 120)
    assert status.state == "succeeded", client.logs(job)
    assert len(cluster.events(job, "worker_started")) == 2 * 4
    assert [worker.failures for worker in status.workers] == [0, 0]
    for rank in (0, 1):
        assert heeding.recorded(folder, "weights", rank) == heeding.recorded(calm, "weights")
    return folder, calm


@pytest.mark.parametrize(
    "script", ["heeding_loop ddp", "heeding_loop fsdp", "heeding_trainer", "heeding_lightning"]
)
def test_three_preemptions_repeat_no_step(up, script):
    folder, calm = run_preempted(up, script)
    for rank in (0, 1):
        assert heeding.recorded(folder, "rows", rank) == heeding.recorded(calm, "rows", rank)


def test_a_job_killed_in_its_save_resumes_from_the_one_before(up):
    folder, calm = run_preempted(up, "heeding_trainer", dies_at=5)
    rows = heeding.recorded(calm, "rows")
    assert heeding.recorded(folder, "rows") == rows[:9] + rows[4:]  # steps 3 to 5 twice
