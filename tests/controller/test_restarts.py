"""Tests that jobs survive a stop or kill of the controller, and that bad databases are refused."""

import random
import socket
import sqlite3
import subprocess
import threading
import time
from contextlib import closing, suppress

import pytest
from support.cli import TIMEOUT, wait_until
from support.cluster import Cluster, is_alive

import shoal

TWO_SLOTS = "[nodes.n]\ncpus = 2"
UNTIL_GO = "while [ ! -e go ]; do sleep 0.01; done"


def test_f11_all_jobs_are_known_and_keep_their_order(up):
    cluster = up(TWO_SLOTS)
    log_start = "echo $SHOAL_JOB_ID | tee -a starts"
    finished = [cluster.wait(cluster.submit(log_start)).id for _ in range(2)]
    running = [cluster.submit(f"{log_start}; {UNTIL_GO}") for _ in range(2)]
    pids = [cluster.await_running(job)[0].pid for job in running]
    waiting = [cluster.submit(log_start, cpus=2) for _ in range(5)]
    cluster.restart()
    jobs = cluster.client.jobs()
    assert [job.id for job in jobs] == finished + running + waiting
    assert [job.state for job in jobs] == ["succeeded"] * 2 + ["running"] * 2 + ["queued"] * 5
    assert [cluster.running(job)[0].pid for job in running] == pids
    last = cluster.submit(log_start, cpus=2)
    (cluster.directory / "go").touch()
    for job in [*finished, *running, *waiting, last]:
        assert cluster.wait(job).state == "succeeded"
        assert cluster.client.logs(job) == f"{job}\n"
    starts = (cluster.directory / "starts").read_text().split()
    assert sorted(starts[:4]) + starts[4:] == [*finished, *running, *waiting, last]


@pytest.mark.parametrize("seed", range(2))
def test_kills_at_random_moments_leave_each_acknowledged_job_to_run_once(up, seed):
    rng = random.Random(seed)
    cluster = up("[nodes.n]\ncpus = 3\ncount = 2")
    acknowledged = {}
    for _ in range(4):
        killer = threading.Timer(rng.uniform(0.02, 0.4), cluster.process.kill)
        killer.start()
        with suppress(shoal.ShoalError):
            while True:
                workers, mode = rng.randint(1, 3), rng.choice(["gang", "independent", "elastic"])
                script = f"echo $SHOAL_JOB_ID.$SHOAL_WORKER >> starts; sleep {rng.random() / 10}"
                acknowledged[cluster.submit(script, workers=workers, mode=mode)] = workers
                time.sleep(rng.random() / 50)
        killer.join()
        cluster.kill()
        cluster.launch()
        time.sleep(rng.uniform(0, 1.5))  # and once more, at some moment of its start
        cluster.restart()
    jobs = {job.id: job.max_workers for job in cluster.client.jobs()}
    assert acknowledged
    assert acknowledged.items() <= jobs.items()
    assert all(cluster.wait(job).state == "succeeded" for job in jobs)
    expected = [f"{job}.{slot}" for job, workers in jobs.items() for slot in range(workers)]
    assert sorted((cluster.directory / "starts").read_text().split()) == sorted(expected)


def test_commands_stay_with_their_jobs_when_the_controller_comes_back_on_another_port(up):
    cluster = up(TWO_SLOTS)
    script = f"echo before; {UNTIL_GO}; echo after"
    with cluster.popen("run", "--", "sh", "-c", script, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"before\n"
        cluster.kill()
        old_address = cluster.address
        with socket.create_server(("127.0.0.1", int(old_address.rpartition(":")[2]))):
            (cluster.directory / "go").touch()
            cluster.start()
        assert cluster.address != old_address
        assert run.stdout.read() == b"after\n"
        assert run.wait(TIMEOUT) == 0


def test_a_wait_ends_when_the_controller_stays_away(up, monkeypatch):
    cluster = up(TWO_SLOTS)
    job = cluster.submit("sleep 600")
    monkeypatch.setattr("shoal.client.connection.RETRY_SECONDS", 0.2)
    threading.Timer(0.2, cluster.process.kill).start()
    with pytest.raises(shoal.ShoalError, match="the controller at"):
        cluster.wait(job)
    assert "Start one with `shoal up`" in cluster.refused("submit", "--", "true")


def test_ctrl_c_leaves_running_jobs_and_ends_idle_agents(up):
    cluster = up("[nodes.n]\ncpus = 1\ncount = 2")
    job = cluster.submit(f"{UNTIL_GO}; exit 5")
    (worker,) = cluster.await_running(job)
    agents = {node.name: node.pid for node in cluster.client.nodes()}
    busy, (idle,) = agents.pop(worker.node), agents.values()
    assert cluster.stop() == 0
    assert "1 job left unfinished" in cluster.log
    wait_until(lambda: not is_alive(idle))
    assert is_alive(worker.pid)
    (cluster.directory / "go").touch()
    wait_until(lambda: not is_alive(busy))
    cluster.start()
    assert cluster.wait(job).failure.exit_code == 5


def test_workers_that_died_with_the_whole_machine_run_again(up):
    cluster = up(TWO_SLOTS)
    job = cluster.submit('[ "$SHOAL_RESTARTS" = 1 ] || sleep 600', workers=2)
    pids = [worker.pid for worker in cluster.await_running(job, 2)]
    cluster.kill()
    for agent in cluster.agents():
        agent.kill()
    wait_until(lambda: not any(map(is_alive, pids)))
    cluster.start()
    assert cluster.wait(job).state == "succeeded"
    assert cluster.events(job, "worker_lost")
    assert not cluster.events(job, "worker_failed")


def test_a_second_controller_is_refused(up):
    cluster = up(TWO_SLOTS)
    assert "already running" in cluster.refused("up", "--port", 0)
    assert cluster.wait(cluster.submit("true")).state == "succeeded"


def test_a_config_that_would_orphan_a_stored_job_is_refused(up):
    cluster = up(TWO_SLOTS)
    job = cluster.submit("sleep 600")
    cluster.kill()
    cluster.configure(f"{TWO_SLOTS}\n[queues.other]\ncapacity = 100")
    assert "default" in cluster.refused("up", "--port", 0, "--config", cluster.config_file)
    cluster.configure(TWO_SLOTS)
    cluster.start()
    cluster.await_running(job)


def test_no_id_is_reused_after_a_backup_is_restored(up):
    cluster = up(TWO_SLOTS)
    cluster.stop()
    backup = (cluster.home / "shoal.db").read_bytes()
    cluster.start()
    forgotten = cluster.wait(cluster.submit("false")).id
    cluster.stop()
    (cluster.home / "shoal.db").write_bytes(backup)
    assert "has lost the jobs from 1 to 1" in cluster.refused("up", "--port", 0)
    (cluster.home / "last-job").unlink()
    cluster.start()
    job = cluster.wait(cluster.submit("true"))
    assert (job.state, int(job.id)) == ("succeeded", int(forgotten) + 1)


def test_a_damaged_write_ahead_log_is_not_taken_for_an_empty_one(up):
    cluster = up(TWO_SLOTS)
    job = cluster.submit("sleep 600")
    cluster.kill()
    log = cluster.home / "shoal.db-wal"
    whole = log.read_bytes()
    log.write_bytes(damaged := b"x" * len(whole))
    assert "-wal file is damaged" in cluster.refused("up", "--port", 0)
    assert log.read_bytes() == damaged
    log.write_bytes(whole)
    cluster.start()
    cluster.await_running(job)


def damage_with(statement):
    """Return a function that damages a database by running the SQL statement on it."""

    def damage(path):
        with closing(sqlite3.connect(path)) as db, db:
            db.execute(statement)

    return damage


DAMAGES = {
    "emptied": (lambda path: path.write_bytes(b""), "missing or empty"),
    "deleted": (lambda path: path.unlink(), "missing or empty"),
    "overwritten": (lambda path: path.write_bytes(b"no database" * 999), "is damaged"),
    "cut short": (lambda path: path.write_bytes(path.read_bytes()[:9000]), "is damaged"),
    "a bad record": (damage_with("UPDATE jobs SET record = x'7b'"), "job 1 cannot be read"),
    "a lost row": (damage_with("DELETE FROM specs"), "job 1 cannot be read"),
    "from the future": (damage_with("PRAGMA user_version = 999"), "Upgrade shoal"),
}


def test_a_damaged_database_is_refused_and_left_as_it_is(tmp_path):
    with closing(Cluster(tmp_path, TWO_SLOTS)) as cluster:
        cluster.start()
        job = cluster.submit("sleep 600")
        (worker,) = cluster.await_running(job)
        cluster.stop()
        path = cluster.home / "shoal.db"
        whole = path.read_bytes()
        for name, (damage, words) in DAMAGES.items():
            damage(path)
            before = path.exists() and path.read_bytes()
            assert words in cluster.refused("up", "--port", 0), name
            assert (path.exists() and path.read_bytes()) == before, name
            path.write_bytes(whole)
        cluster.start()
        assert cluster.running(job)[0].pid == worker.pid
