"""Which GPUs the workers of local nodes get, on a machine with a stand-in for NVML."""

import json
import sqlite3
from contextlib import closing

import pytest
from support.cli import shoal_run, wait_until
from support.cluster import cluster_up
from support.stand_in_gpus import UUIDS, with_gpus

from shoal.errors import ShoalError

A, B, C, D = UUIDS
SHOW = "--", "sh", "-c", 'echo "$CUDA_VISIBLE_DEVICES $SHOAL_GPUS"'


@pytest.fixture(autouse=True)
def no_list(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def nodes(**gpus):
    return "".join(f'[nodes.{n}]\ncpus = 8\ngpus = {gpus[n]}\nlabel = "{n}"\n' for n in gpus)


def hold(cluster, node, gpus=1):
    return cluster.submit("echo $CUDA_VISIBLE_DEVICES; sleep 600", gpus=gpus, node_label=node)


def seen(cluster, job):
    return wait_until(lambda: cluster.client.logs(job)).strip().split(",")


def end(cluster, *jobs):
    for job in jobs:
        cluster.client.cancel(job)
        cluster.wait(job)


def reload(cluster, **gpus):
    cluster.configure(nodes(**gpus))
    cluster.client.reload()


@pytest.mark.parametrize(("cards", "names"), [(4, UUIDS), (0, list("0123"))])
def test_nodes_keep_disjoint_gpus_across_a_reload_and_a_restart(tmp_path, cards, names):
    with cluster_up(tmp_path, nodes(a=1, b=2), env=with_gpus(tmp_path, count=cards)) as cluster:
        first = hold(cluster, "b")
        assert seen(cluster, first) == [names[1]]
        reload(cluster, c=1, b=2, a=1)
        cluster.restart()
        others = [hold(cluster, node) for node in "abc"]
        assert [seen(cluster, job) for job in others] == [[names[0]], [names[2]], [names[3]]]
        assert cluster.running(first)[0].gpus == (names[1],)


def test_a_gpu_that_moves_to_another_node_waits_for_its_worker(tmp_path):
    with cluster_up(tmp_path, nodes(a=4), env=with_gpus(tmp_path)) as cluster:
        old = hold(cluster, "a", gpus=3)
        assert seen(cluster, old) == [A, B, C]
        with pytest.raises(ShoalError, match="5 GPUs in all, and this machine has 4"):
            reload(cluster, a=4, b=1)
        reload(cluster, a=1, b=3)
        fits, waits = hold(cluster, "b"), hold(cluster, "b", gpus=2)
        assert seen(cluster, fits) == [D]
        assert cluster.client.status(waits).state == "queued"
        end(cluster, old)
        assert seen(cluster, waits) == [B, C]


def test_a_restart_with_another_list_gives_only_gpus_of_that_list(tmp_path):
    env = with_gpus(tmp_path) | {"CUDA_VISIBLE_DEVICES": "2,3"}
    with cluster_up(tmp_path, nodes(a=4), env=env) as cluster:
        assert "4 GPUs in all, and CUDA_VISIBLE_DEVICES=2,3 allows 2" in cluster.log
        with pytest.raises(ShoalError, match="GPU"):
            cluster.submit("true", workers=4, gpus=1, node_label="a")
        script = "echo $CUDA_VISIBLE_DEVICES; until rm fail 2>&-; do sleep 0.05; done; false"
        old = cluster.submit(script, gpus=1, node_label="a", max_restarts=1)
        assert seen(cluster, old) == [C]
        cluster.env["CUDA_VISIBLE_DEVICES"] = "GPU-a,1"
        cluster.restart()
        assert seen(cluster, hold(cluster, "a")) == [A]
        (tmp_path / "fail").touch()
        wait_until(lambda: len(cluster.client.logs(old).split()) == 2)
        assert cluster.client.logs(old).split() == [C, B]


def test_workers_stored_with_only_an_index_keep_their_gpus(tmp_path):
    with cluster_up(tmp_path, nodes(a=2, b=2), env=with_gpus(tmp_path)) as cluster:
        old = [hold(cluster, node) for node in "ab"]
        for job in old:
            cluster.await_running(job)
        cluster.kill()
        # As release 0.1.0 left them: both have index 0, which there meant the machine's first GPU.
        with closing(sqlite3.connect(cluster.home / "shoal.db")) as db, db:
            for table in ("workers", "nodes"):
                for (stored,) in db.execute(f"SELECT record FROM {table}").fetchall():
                    record = json.loads(stored)
                    record.pop("booked_gpus", None)
                    record.get("declared", {}).pop("gpu_names", None)
                    update = f"UPDATE {table} SET record = ? WHERE record = ?"
                    db.execute(update, [json.dumps(record).encode(), stored])
        cluster.start()
        assert [cluster.running(job)[0].gpus for job in old] == [(A,), (A,)]
        new = [hold(cluster, node) for node in "aabb"]
        wait_until(lambda: sum(bool(cluster.running(job)) for job in new) == 2)
        end(cluster, *old)
        assert sorted(gpu for job in new for gpu in seen(cluster, job)) == UUIDS


def test_up_says_that_mig_is_on_and_leaves_that_gpu_out(tmp_path):
    with cluster_up(tmp_path, env=with_gpus(tmp_path, count=2, split=(0,))) as cluster:
        assert f"MIG is on for {A}" in cluster.log
        assert seen(cluster, hold(cluster, None)) == [B]


@pytest.mark.parametrize(
    ("mode", "lines"),
    [
        ("gang", [f"{D},{C},{B},{A} 0,1", f"{D},{C},{B},{A} 2,3"]),
        ("elastic", [f"{D},{C} 0,1", f"{B},{A} 0,1"]),
        ("independent", [f"{D},{C} 0,1", f"{B},{A} 0,1"]),
    ],
)
def test_a_variable_names_a_workers_own_gpus_in_every_mode(tmp_path, mode, lines):
    env = with_gpus(tmp_path) | {"CUDA_VISIBLE_DEVICES": "3,GPU-d,2,1,0"}
    run = shoal_run("-n", 2, "--gpus", 2, "--mode", mode, *SHOW, cwd=tmp_path, env=env)
    assert sorted(run.stdout.splitlines()) == [f"[{n}] {line}" for n, line in enumerate(lines)]


def test_a_job_that_needs_more_than_the_list_is_refused_or_takes_turns(tmp_path):
    env = with_gpus(tmp_path, count=0) | {"CUDA_VISIBLE_DEVICES": A}
    run = shoal_run("--gpus", 2, *SHOW, cwd=tmp_path, env=env)
    assert (run.code, run.stdout) == (2, "")
    assert f"{A} allows 1 GPU" in run.stderr
    run = shoal_run("-n", 2, "--gpus", 1, "--mode", "independent", *SHOW, cwd=tmp_path, env=env)
    assert run.stdout.splitlines() == [f"[0] {A} 0", f"[1] {A} 0"]
    assert "at most 1 worker" in run.stderr
