"""SHOAL_HOME keeps no ended job's environment, and its damage or misplacement is reported."""

import os
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest
from support.cli import TIMEOUT, wait_until
from support.cluster import Cluster

from shoal.controller.storage.store import Store
from shoal.errors import Unavailable
from shoal.lifecycle import Cluster as Lifecycle
from shoal.lifecycle import Settings
from shoal.protocol.home import Home
from shoal.records.jobs import JobSpec
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources
from shoal.scheduler import Scheduler

NODE = "[nodes.n]\ncpus = 1"
SECRET = "hunter2hunter2"
# What shoal 0.1.0 does to lock a home.
LOCK_AS_RELEASED = """
import os, sys
lock = open(sys.argv[1], "a")
os.lockf(lock.fileno(), os.F_TLOCK, 0)
print(flush=True)
sys.stdin.read()
"""


def files_with_secret(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return [path.name for path in files if SECRET.encode() in path.read_bytes()]


def test_an_environment_is_erased_when_its_job_ends(up):
    cluster = up(NODE)
    job = cluster.submit("sleep 600", env={"KEY": SECRET})
    cluster.await_running(job)
    assert files_with_secret(cluster.home)
    cluster.client.cancel(job)
    cluster.wait(job)
    assert files_with_secret(cluster.home) == []


def test_environments_are_erased_after_many_endings_and_behind_a_reader(up):
    cluster = up(NODE)
    with closing(sqlite3.connect(cluster.home / "shoal.db")) as backup:
        backup.execute("BEGIN")
        backup.execute("SELECT * FROM jobs").fetchall()
        for job in [cluster.submit("true", env={"KEY": SECRET}) for _ in range(10)]:
            cluster.wait(job)
    wait_until(lambda: not files_with_secret(cluster.home), 30)


def test_free_pages_are_erased_however_sqlite_was_built(tmp_path, monkeypatch):
    def connect_as_by_default(*args, connect=sqlite3.connect, **options):
        db = connect(*args, **options)
        db.execute("PRAGMA secure_delete = OFF")  # Debian's build has it on
        return db

    monkeypatch.setattr(sqlite3, "connect", connect_as_by_default)
    rng, lifecycle = random.Random(0), Lifecycle(Scheduler(), Settings())
    lifecycle.set_node(NodeSpec(name="n", resources=Resources.of(8, 1 << 40, 0)), usable=False)
    with closing(Store(Home(tmp_path), durable=False)) as store:
        for number in range(1, 200):
            variables = {"KEY": SECRET * rng.randint(1, rng.choice([3, 70, 900]))}
            lifecycle.submit(0, number, "ana", JobSpec(command=("true",), environment=variables))
            store.commit(lifecycle.advance(0))
        for job in rng.sample(list(lifecycle.jobs), len(lifecycle.jobs)):
            lifecycle.cancel(0, job, "")
            store.commit(lifecycle.advance(0))
    assert files_with_secret(tmp_path) == []


def test_what_an_earlier_release_left_in_free_pages_is_erased(tmp_path):
    with closing(Cluster(tmp_path, NODE)) as cluster:
        Store(Home(cluster.home), durable=False).close()
        with closing(sqlite3.connect(cluster.home / "shoal.db")) as db:
            db.executescript(
                f"PRAGMA secure_delete = OFF; INSERT INTO specs VALUES (1, '{SECRET * 9999}');"
                "DELETE FROM specs"
            )
        assert files_with_secret(cluster.home)
        cluster.start()
        assert files_with_secret(cluster.home) == []


def test_a_revocation_lost_from_the_end_of_the_log_is_reported(up):
    cluster = up(NODE)
    cluster.client.add_token("ana")
    cluster.client.revoke_tokens("ana")
    cluster.kill()
    log = cluster.home / "shoal.db-wal"
    os.truncate(log, log.stat().st_size - 7)
    cluster.launch()
    wait_until(lambda: cluster.process.poll() is not None or "is up at" in cluster.log)
    assert "has lost its latest changes" in cluster.log
    (cluster.home / "last-job").unlink()
    cluster.start()


@pytest.mark.parametrize("mark", [None, b"", b"\0" * 40, b"%19d\n" % 0])
def test_a_mark_that_a_crash_left_behind_the_database_is_no_alarm(tmp_path, mark):
    home = Home(tmp_path)
    with closing(Store(home, durable=False)) as store:
        store.add_token("a", "ana", False)
        earlier = home.last_job.read_bytes()
        store.revoke_tokens("ana")
    home.last_job.write_bytes(earlier if mark is None else mark)
    with closing(Store(home, durable=False)) as store:
        assert store.tokens() == []


def test_deleting_the_lock_and_the_address_admits_no_second_controller(up):
    cluster = up(NODE)
    job = cluster.submit("sleep 600")
    for name in ("controller.lock", "api.json"):
        (cluster.home / name).unlink()
    assert Home(cluster.home).is_locked()
    assert "already running" in cluster.refused("up", "--port", 0)
    wait_until((cluster.home / "api.json").exists)
    assert cluster.json("status", job)["id"] == job
    command = [sys.executable, "-c", LOCK_AS_RELEASED, cluster.home / "controller.lock"]
    released = subprocess.run(command, input=b"", capture_output=True, check=False)
    assert b"BlockingIOError" in released.stderr


def test_a_controller_of_the_release_is_seen(tmp_path):
    command = [sys.executable, "-c", LOCK_AS_RELEASED, tmp_path / "controller.lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as released:
        released.stdout.readline()
        assert Home(tmp_path).is_locked()
        with pytest.raises(Unavailable, match="already running"), Home(tmp_path).locked():
            pass


def replace_with_a_copy(home):
    home.rename(old := home.with_name("old"))
    shutil.copytree(old, home, ignore=shutil.ignore_patterns("nodes"))


@pytest.mark.parametrize(
    "damage", [replace_with_a_copy, lambda home: (home / "shoal.db-wal").unlink()]
)
def test_a_controller_stops_when_its_database_is_taken_away(up, damage):
    cluster = up(NODE)
    job = cluster.wait(cluster.submit("true")).id
    damage(cluster.home)
    assert cluster.process.wait(TIMEOUT) == 1
    assert "was deleted, moved or replaced while the controller ran" in cluster.log
    cluster.start()
    assert cluster.client.status(job).state == "succeeded"


def test_without_a_home_run_works_and_other_commands_ask_for_one(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import pwd\npwd.getpwuid = {}.__getitem__\n")
    cluster = Cluster(tmp_path)
    for name in ("HOME", "SHOAL_HOME", "XDG_STATE_HOME"):
        cluster.env.pop(name, None)
    cluster.env["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *sys.path])
    assert cluster.ok("run", "--", "echo", "hello") == "hello\n"
    assert "Set SHOAL_HOME" in cluster.refused("up", "--port", 0)
    assert "Set SHOAL_HOME" in cluster.refused("jobs", env={"SHOAL_HOME": "~nosuchuser/x"})


def test_the_longest_path_works_and_a_longer_one_is_explained(tmp_path):
    parent = tmp_path.resolve() / ("a" * 200)
    parent /= "b" * (480 - len(str(parent)))
    longest, too_long = (
        parent / ("c" * (size - len(f"{parent}//shoal.db"))) for size in (504, 505)
    )
    for root in (longest, too_long):
        root.mkdir(parents=True)
    Store(Home(longest), durable=True).close()
    with pytest.raises(Unavailable, match=r"too long.*Set SHOAL_HOME"):
        Store(Home(too_long), durable=True)


def test_a_database_opens_without_the_names_of_newer_sqlites(tmp_path, monkeypatch):
    class Older(sqlite3.Connection):
        def execute(self, statement, *values):
            return super().execute(statement.replace("sqlite_schema", "unknown"), *values)

    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda *a, **k: connect(*a, **k, factory=Older))
    for _ in range(2):
        Store(Home(tmp_path), durable=False).close()
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 7, 17))
    with pytest.raises(Unavailable, match=r"needs 3\.24 or later"):
        Store(Home(tmp_path), durable=False)


@pytest.mark.parametrize(("kind", "warns"), [("nfs4", True), ("lustre", True), ("xfs", False)])
def test_a_home_on_a_network_file_system_gets_a_warning(tmp_path, monkeypatch, caplog, kind, warns):
    kinds = {"/": "ext4", str(tmp_path.resolve().parent): kind, f"{tmp_path}-other": "nfs"}
    mounts = [SimpleNamespace(mountpoint=point, fstype=kind) for point, kind in kinds.items()]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    Store(Home(tmp_path), durable=True).close()
    assert (f"network file system ({kind})" in caplog.text) == warns
    assert ("Set SHOAL_HOME" in caplog.text) == warns
