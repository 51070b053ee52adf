"""What a worker gets from its submitter, from its node and from `--env`."""

import json
import os
import sqlite3
import stat
import sys
from contextlib import closing

import httpx
import pytest
from support.cli import TIMEOUT, shoal_run
from support.cluster import cluster_up

CONFIG = """
    [nodes.plain]
    cpus = 4
    gpus = 2

    [nodes.tuned]
    cpus = 4
    label = "tuned"
    env = { LD_LIBRARY_PATH = "/node/lib", NIC = "node", OMP_NUM_THREADS = 7 }
"""
PRINT = [sys.executable, "-Sc", "import json, os; print(json.dumps(dict(os.environ)))"]
LAUNCHERS = {
    "torchrun": "RANK LOCAL_RANK WORLD_SIZE MASTER_PORT TORCHELASTIC_RUN_ID OMP_NUM_THREADS "
    "TORCHELASTIC_ERROR_FILE TORCHELASTIC_SIGNALS_TO_HANDLE TORCH_NCCL_ASYNC_ERROR_HANDLING",
    "slurm": "SLURM_JOB_ID SLURM_PROCID SLURM_NTASKS SLURM_ARRAY_TASK_ID SLURMD_NODENAME",
    "mpi": "OMPI_COMM_WORLD_RANK PMI_SIZE PMIX_RANK MPI_LOCALRANKID MV2_COMM_WORLD_SIZE",
    "ray": "RAY_JOB_ID RAY_RAYLET_PID OMP_NUM_THREADS",
    "accelerate": "ACCELERATE_DYNAMO_BACKEND ACCELERATE_MIXED_PRECISION FSDP_VERSION",
}
SETTINGS = ["SLURM_CONF", "OMPI_MCA_btl", "RAY_ADDRESS", "ACCELERATE_LOG_LEVEL", "RANKING"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    agent = {"SHOAL_NODE_VARIABLES": "NIC,CACHE", "NIC": "agent", "CACHE": "agent", "OWN": "agent"}
    with cluster_up(tmp_path_factory.mktemp("cluster"), CONFIG, env=agent) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def default_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def output(cluster, job):
    assert cluster.wait(job).state == "succeeded", cluster.client.logs(job)
    return cluster.client.logs(job)


def variables(cluster, **options):
    return json.loads(output(cluster, cluster.client.submit(PRINT, **options)))


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_launchers_variables_are_not_inherited(cluster, monkeypatch, launcher):
    names = LAUNCHERS[launcher].split()
    for name in names + SETTINGS:
        monkeypatch.setenv(name, "1")
    found = variables(cluster, mode="elastic", cpus=2, env={names[0]: "given"})
    assert found.pop("OMP_NUM_THREADS") == "2"
    assert {name: found[name] for name in names if name in found} == {names[0]: "given"}
    assert found.keys() >= set(SETTINGS)


def test_a_job_inherits_nothing_that_an_outer_job_was_given(cluster, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", "/my/lib")
    submit = (
        "import shoal, sys; client = shoal.Client(*sys.argv[1:3]); "
        "print(client.submit(sys.argv[3:], mode='independent', cpus=2))"
    )
    command = [sys.executable, "-c", submit, cluster.address, cluster.token, *PRINT]
    inner = output(cluster, cluster.client.submit(command, node_label="tuned")).strip()
    found = json.loads(output(cluster, inner))
    assert (found["OMP_NUM_THREADS"], found["LD_LIBRARY_PATH"]) == ("2", "/my/lib")
    assert not found.keys() & {"RANK", "TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCHELASTIC_ERROR_FILE"}


def test_env_wins_over_the_node_which_wins_over_the_submitter(cluster, monkeypatch):
    names = ["LD_LIBRARY_PATH", "NIC", "CACHE", "OWN"]
    for name in names:
        monkeypatch.setenv(name, "mine")
    found = variables(cluster, node_label="tuned")
    assert [found[name] for name in names] == ["/node/lib", "node", "agent", "mine"]
    found = variables(cluster, node_label="tuned", env=dict.fromkeys(names, "mine"))
    assert [found[name] for name in names] == ["mine"] * 4


def test_directories_that_the_node_cannot_write_are_not_inherited(cluster, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert variables(cluster)["HOME"] == str(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null/cache")
    found = variables(cluster)
    assert os.access(found["HOME"], os.W_OK)
    assert "XDG_CACHE_HOME" not in found
    assert variables(cluster, env={"HOME": "/nowhere"})["HOME"] == "/nowhere"


def test_files_follow_the_submitters_umask(cluster):
    before = os.umask(0o077)
    try:
        private = cluster.ok("submit", "--", "touch", "private").strip()
        os.umask(0o002)
        shared = cluster.submit("touch shared")
    finally:
        os.umask(before)
    for job, name, mode in [(private, "private", 0o600), (shared, "shared", 0o664)]:
        cluster.wait(job)
        assert stat.S_IMODE((cluster.directory / name).stat().st_mode) == mode


def test_not_even_env_gives_a_job_the_token(cluster):
    assert "SHOAL_TOKEN" not in variables(cluster, env={"SHOAL_TOKEN": "secret"})


def test_an_ended_job_keeps_neither_names_nor_values_of_env(cluster):
    cluster.wait(job := cluster.submit("true", env={"PRIVATE_NAME": "PRIVATE_VALUE"}))
    with closing(sqlite3.connect(cluster.home / "shoal.db")) as db:
        (record,) = db.execute("SELECT record FROM specs WHERE job = ?", [job]).fetchone()
    assert b"PRIVATE" not in record


def test_a_job_posted_with_only_an_environment_gets_it(cluster):
    body = {"command": PRINT, "mode": "independent", "environment": {"RANK": "5"}}
    options = {"headers": {"Authorization": f"Bearer {cluster.token}"}, "trust_env": False}
    url = f"{cluster.address}/api/v1/jobs"
    job = httpx.post(url, json=body, timeout=TIMEOUT, **options).json()
    assert json.loads(output(cluster, job))["RANK"] == "5"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"env": {"CUDA_VISIBLE_DEVICES": "1"}}, ["--gpus", "docs/training/gpu.md"]),
        ({"env": {"CUDA_VISIBLE_DEVICES": ""}, "gpus": 1}, ["--gpus", "docs/training/gpu.md"]),
        ({"env": {"MASTER_PORT": "1"}}, ["MASTER_PORT has no effect"]),
        ({"gpus": 2}, ["--no-local-rank"]),
        ({"env": {"CUDA_VISIBLE_DEVICES": ""}}, []),
        ({"env": {"MASTER_PORT": "1"}, "gpus": 2, "mode": "independent"}, []),
    ],
    ids=str,
)
def test_the_submitter_is_told_of_a_setting_that_will_not_work(cluster, capsys, options, words):
    cluster.client.submit(["true"], **options)
    said = capsys.readouterr().err
    assert len(said.splitlines()) == bool(words)
    assert all(word in said for word in words)


def test_a_gang_can_do_without_the_variables_that_stand_for_torchrun(tmp_path):
    found = json.loads(shoal_run("--no-local-rank", "--", *PRINT, cwd=tmp_path).stdout)
    assert found.keys() >= {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}
    assert not found.keys() & {"LOCAL_RANK", "TORCHELASTIC_RUN_ID"}
