"""Tests of the controller and of `shoal run` when a disk is full.

They mount small file systems, so test_full_disk.py runs them inside a private namespace.
"""

import os
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from support import training
from support.cli import shoal_run, shoal_running, wait_until
from support.cluster import cluster_up

import shoal
from benchmarks.support.loopback import require_confinement

UNTIL_GO = "until [ -e go ]; do sleep 0.01; done"
ALLREDUCE = "import numpy, shoal; print(shoal.world().allreduce(numpy.ones(1 << 20)).sum())"


@contextmanager
def small_disk(path):
    require_confinement()
    os.makedirs(path, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", path], check=True)
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


@contextmanager
def filled(disk, free_bytes=0):
    """Fill the disk for the length of the block, leaving `free_bytes` bytes free."""
    ballast = Path(disk, "ballast")
    with suppress(OSError):  # the cluster may take some of the space meanwhile
        ballast.write_bytes(bytes(shutil.disk_usage(disk).free - free_bytes))
    yield
    ballast.unlink()


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk") as disk:
        yield disk


@pytest.fixture
def cluster(tmp_path, disk):
    with cluster_up(tmp_path, "[nodes.n]\ncpus = 2", env={"SHOAL_HOME": disk / "home"}) as cluster:
        yield cluster


def health(cluster):
    return httpx.get(f"{cluster.address}/health", trust_env=False).status_code


@pytest.mark.parametrize("is_killed", [False, True], ids=["waits", "is killed meanwhile"])
def test_a_controller_refuses_what_it_cannot_store_and_keeps_the_rest(cluster, disk, is_killed):
    running = cluster.submit(f"{UNTIL_GO}; echo late", cpus=2)
    waiting = cluster.submit("echo $SHOAL_JOB_ID >> starts")
    cluster.await_running(running)
    with filled(disk):
        refusal = cluster.refused("submit", "--", "touch", "refused")
        assert "disk is full" in refusal
        assert health(cluster) == 503
        (cluster.directory / "go").touch()
        with pytest.raises(shoal.ShoalError, match="disk is full"):
            cluster.client.add_token("ana")
        assert waiting in [job.id for job in cluster.client.jobs()]
        if is_killed:
            cluster.kill()
            assert "disk is full" in cluster.refused("up", "--port", 0, *cluster.flags)
    if is_killed:
        cluster.start()
    assert [cluster.wait(job).state for job in (running, waiting)] == ["succeeded"] * 2
    assert cluster.wait(cluster.submit("true")).state == "succeeded"
    assert (cluster.directory / "starts").read_text() == f"{waiting}\n"
    assert not (cluster.directory / "refused").exists()
    assert health(cluster) == 200


def test_training_that_ends_on_a_full_disk_keeps_its_result(cluster, disk):
    settings = {"calls": 2, "faults": [{"at": "update", "iteration": 5, "do": "pause"}]}
    job = cluster.submit(f"{shlex.join(training.command(settings))} 2>> said", workers="2:2")
    wait_until(lambda: training.fired(cluster.directory))
    with filled(disk):
        (cluster.directory / "resume-0").touch()
        wait_until(lambda: "could not store the result" in (cluster.directory / "said").read_text())
    status = cluster.wait(job)
    assert (status.state, status.rounds_repeated) == ("succeeded", 0), status
    assert training.digests(cluster.directory) == training.undisturbed(settings)


def test_a_run_without_disk_space_for_its_own_controller_says_so(tmp_path, disk):
    with filled(disk, free_bytes=40_000):
        run = shoal_run("--", "true", cwd=tmp_path, env={"TMPDIR": disk})
    assert (run.code, len(run.stderr.splitlines())) == (1, 1), run
    assert "disk is full" in run.stderr


def test_a_run_whose_disk_fills_up_waits_for_space(tmp_path, disk):
    with shoal_running("sh", "-c", UNTIL_GO, cwd=tmp_path, env={"TMPDIR": disk}) as run:
        wait_until(lambda: run.count("worker_started"))
        with filled(disk):
            (tmp_path / "go").touch()
            wait_until(lambda: "disk is full" in run.stderr)
        assert run.wait().code == 0, run
    assert "can be written again" in run.stderr


def test_a_full_dev_shm_does_not_matter(tmp_path):
    with small_disk("/dev/shm") as disk, filled(disk):
        run = shoal_run("-n", 2, "--", sys.executable, "-c", ALLREDUCE, cwd=tmp_path)
    assert (run.code, run.stdout.count("2097152.0")) == (0, 2), run


def test_the_dashboard_says_that_the_disk_is_full_before_any_write_has_failed(cluster, disk):
    def overview():
        headers = {"Authorization": f"Bearer {cluster.token}"}
        return httpx.get(cluster.address, headers=headers, trust_env=False).text

    assert "disk" not in overview()
    with filled(disk):
        assert "disk is full" in overview()
    assert "disk" not in overview()
