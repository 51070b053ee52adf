"""Tests of `shoal shell` on a real pseudo-terminal."""

import signal
import subprocess
import sys

import pytest
from support.cli import TIMEOUT, clean_environment, wait_until
from support.cluster import cluster_up, is_alive
from support.shells import (
    SHELL,
    ask,
    await_prompt,
    check_shell_and_exec,
    drive_a_terminal,
    exit_code,
    on_terminal,
)

from shoal.client.terminal import PLACEHOLDER
from shoal.errors import JobRejected
from shoal.records.jobs import JobSpec

CLIENT_LEFT = "cancelled, since its shell's client went away"
NODE = "[nodes.n]\ncpus = 2"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with cluster_up(tmp_path_factory.mktemp("shell"), NODE) as cluster:
        yield cluster


def shell_on(cluster, *flags):
    return on_terminal(cluster.directory, cluster.env, "shell", *flags)


def identify(child):
    """Return the job and the pid of the shell on `child`."""
    await_prompt(child)
    child.sendline("echo is $SHOAL_JOB_ID $$ here")
    child.expect(r"is (\d+) (\d+) here")
    return child.match[1], int(child.match[2])


def test_a_shell_and_an_exec_are_real_terminals(cluster):
    assert check_shell_and_exec(cluster) == []


def test_a_shell_works_without_a_cluster(tmp_path):
    with on_terminal(tmp_path, clean_environment(tmp_path), "shell", "--", *SHELL) as child:
        drive_a_terminal(child)
        assert "shoal:" not in child.before


def test_the_clients_shell_reads_a_script_from_a_pipe(cluster):
    program = "import shoal; print('code', shoal.Client().shell(cpus=2))"
    done = subprocess.run(
        [sys.executable, "-c", program],
        input=b"echo $OMP_NUM_THREADS; exit 4",
        env={k: v for k, v in cluster.env.items() if k != "OMP_NUM_THREADS"} | {"SHELL": "/no/sh"},
        capture_output=True,
        timeout=TIMEOUT,
    )
    assert (done.stdout, done.stderr) == (b"2\ncode 4\n", b"")


def test_a_queued_shell_says_why_and_leaves_the_queue_with_its_client(cluster):
    with shell_on(cluster, "--cpus", 2) as first:
        job, pid = identify(first)
        with shell_on(cluster) as interrupted, shell_on(cluster) as killed:
            with shell_on(cluster) as patient:
                queued = []
                for child in (interrupted, killed, patient):
                    child.expect(r"job (\d+) is queued: \w+")
                    queued.append(child.match[1])
                interrupted.sendcontrol("c")
                killed.kill(signal.SIGKILL)
                assert exit_code(interrupted) == 130
                assert [cluster.wait(each).started_at for each in queued[:2]] == [None, None]
                first.kill(signal.SIGKILL)
                assert identify(patient)[0] == queued[2]
                patient.kill(signal.SIGTERM)
                assert exit_code(patient) == 128 + signal.SIGTERM
            assert cluster.wait(queued[2]).state == "cancelled"
    assert (cluster.wait(job).reason, is_alive(pid)) == (CLIENT_LEFT, False)


def test_a_cancelled_shell_says_so_and_restores_the_terminal(cluster):
    with shell_on(cluster) as child:
        cluster.client.cancel(identify(child)[0])
        child.expect("the shell was ended with its worker: cancelled by")
        assert exit_code(child) == 137


def test_a_shell_that_exits_0_succeeds_and_frees_all_its_workers(cluster):
    assert cluster.ok("shell", "-n", 2, "--", "sh", "-c", "echo $RANK $WORLD_SIZE") == "0 2\n"
    job = cluster.client.jobs()[-1].id
    assert cluster.wait(job).state == "succeeded"
    assert cluster.client_of("bob").events(job) == cluster.client.events(job)
    with pytest.raises(JobRejected, match="was a shell"):
        cluster.client.rerun(job)


@pytest.mark.parametrize("how", ["kill", pytest.param("stop", marks=pytest.mark.long)])
def test_a_restart_of_the_controller_frees_a_shell(cluster, how):
    with shell_on(cluster) as child:
        job, pid = identify(child)
        getattr(cluster, how)()
        child.expect("connection to the controller was lost")
        assert exit_code(child) == 1
    wait_until(lambda: not is_alive(pid))
    assert "Traceback" not in cluster.log
    cluster.start()
    assert cluster.wait(job).reason.startswith("cancelled, since its shell")


@pytest.mark.long
def test_a_frozen_or_absent_client_frees_its_job_and_an_idle_one_does_not(cluster):
    with shell_on(cluster) as idle, shell_on(cluster) as frozen:
        await_prompt(idle)
        job, pid = identify(frozen)
        frozen.kill(signal.SIGSTOP)
        unclaimed = cluster.client._jobs.submit(JobSpec(command=PLACEHOLDER, is_interactive=True))
        for each in (job, unclaimed):
            assert cluster.wait(each).reason == CLIENT_LEFT
        assert not is_alive(pid)
        frozen.kill(signal.SIGCONT)
        assert exit_code(frozen) == 1
        ask(idle, "echo $((6 * 7))", "42")
