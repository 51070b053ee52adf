"""`shoal dshell` with real processes, on a real cluster."""

import shlex
from pathlib import Path

import pytest
from support.cli import TIMEOUT, wait_until
from support.cluster import Cluster, cluster_up

NODES = """
    [nodes.plain]
    cpus = 4
    memory = "4GiB"
    [nodes.special]
    cpus = 4
    memory = "4GiB"
"""
ON_X = shlex.split(
    "dshell --jar any.jar --num_containers 4 --shell_command sleep --shell_args 2 "
    "--master_memory 512 --master_vcores 2 --container_memory 128 --container_vcores 1 "
    "--node_label_expression x"
)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with cluster_up(tmp_path_factory.mktemp("dshell"), NODES) as cluster:
        yield cluster


def dshell(cluster, command, flags=""):
    return cluster.shoal("dshell", "-shell_command", command, *shlex.split(flags))


@pytest.mark.parametrize("live", [False, True], ids=["from the config", "added live"])
def test_all_containers_run_on_the_labelled_node(tmp_path, live):
    with cluster_up(tmp_path, NODES + ("" if live else 'label = "x"')) as cluster:
        if live:
            refused = cluster.shoal(*ON_X)
            assert refused.returncode == 1, refused
            cluster.ok("nodes", "label", "special", "x")
        cluster.ok(*ON_X)
        (job,) = cluster.json("jobs")
        assert job["state"] == "succeeded"
        assert [worker["node"] for worker in job["workers"]] == ["special"] * 4


def test_it_needs_no_controller_and_counts_containers_from_one(tmp_path):
    done = dshell(Cluster(tmp_path), "echo $YARN_SHELL_ID", "-num_containers 3")
    assert done.returncode == 0, done
    assert sorted(done.stdout.splitlines()) == ["[0] 1", "[1] 2", "[2] 3"]


def test_arguments_and_variables_reach_the_command(cluster):
    flags = "--shell_args -l '$A' '${B-unset}.' --master_port 'x y' --shell_env A=b=c -shell_env B"
    done = dshell(cluster, "printf '<%s>'", flags)
    assert (done.returncode, done.stdout) == (0, "<-l><b=c><.><--master_port><x><y>")


def test_a_script_travels_with_the_job_and_may_come_from_windows(cluster):
    script = cluster.directory / "it's a script.sh"
    script.write_bytes(b'\xef\xbb\xbf#!/bin/bash\r\necho "$YARN_SHELL_ID $# $2"\r\n')
    assert cluster.ok("dshell", "--shell_script", script, "--shell_args", "a", "b") == "1 2 b\n"


def test_localized_files_are_in_a_directory_that_is_then_removed(cluster):
    (cluster.directory / "data").mkdir()
    (cluster.directory / "data/a $b.txt").write_text("inside\n")
    done = dshell(cluster, "cat 'a $b.txt'; pwd; exit 3", "--localize_files 'data/a $b.txt'")
    content, directory = done.stdout.splitlines()
    assert (done.returncode, content) == (2, "inside")
    assert not Path(directory).exists()


def test_one_failure_fails_the_job_and_the_others_finish(cluster):
    command = "[ $YARN_SHELL_ID = 1 ] && exit 7; echo finished"
    done = dshell(cluster, command, "--num_containers 3 --container_vcores 4")
    assert (done.returncode, done.stdout.count("finished")) == (2, 2)
    assert "exited with code 7" in done.stderr


@pytest.mark.parametrize(
    ("policy", "retries", "code", "runs"),
    [
        pytest.param("1", 5, 0, 3, id="on any error"),
        pytest.param("1", 1, 2, 2, id="on any error, until the retries are spent"),
        pytest.param("2 --container_retry_error_codes 1,7", -1, 0, 3, id="on a listed code"),
        pytest.param("2 --container_retry_error_codes 7", 1, 2, 2, id="on a listed code, once"),
        pytest.param("2 --container_retry_error_codes 1,2", 5, 2, 1, id="not on another code"),
    ],
)
def test_retries(cluster, tmp_path, policy, retries, code, runs):
    log = shlex.quote(str(tmp_path / "runs"))
    done = dshell(
        cluster,
        f"date +%s.%N | tee -a {log}; [ $(wc -l < {log}) = 3 ] || exit 7",
        f"--container_retry_policy {policy} --container_max_retries {retries} "
        "--container_retry_interval 200",
    )
    starts = list(map(float, done.stdout.split()))
    assert (done.returncode, len(starts)) == (code, runs)
    assert starts[-1] - starts[0] >= 0.2 * (runs - 1)


def test_the_timeout_cancels_the_job(cluster):
    done = dshell(cluster, "sleep 600", "--timeout 300 --appname slow")
    assert done.returncode == 2
    assert "Raise --timeout" in done.stderr
    assert [job["state"] for job in cluster.json("jobs") if job["name"] == "slow"] == ["cancelled"]


@pytest.mark.parametrize("flags", ["--queue absent", "--container_vcores 5"])
def test_a_refused_job_exits_with_one(cluster, flags):
    done = dshell(cluster, "true", flags)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)


def test_a_preempted_container_runs_again(tmp_path):
    config = """
        queues.owner.capacity = 100
        queues.default.capacity = 0
        preemption = { interval = "50ms", grace = "1s" }
        nodes.only.cpus = 1
    """
    command = "echo $YARN_SHELL_ID >> starts; [ -e owner-ran ] || sleep 600"
    starts = tmp_path / "starts"
    with (
        cluster_up(tmp_path, config) as cluster,
        cluster.popen("dshell", "--shell_command", command) as process,
    ):
        try:
            wait_until(
                lambda: process.poll() is not None or (starts.exists() and starts.read_text())
            )
            cluster.submit("touch owner-ran", queue="owner")
            assert process.wait(TIMEOUT) == 0
        finally:
            process.kill()
    assert starts.read_text() == "1\n1\n"
