"""Tests of steps on a real cluster: shares, streams, signals, records and faults."""

import hashlib
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.cli import TIMEOUT, wait_until
from support.cluster import cluster_up, is_alive
from support.slurm import TWO_NODES
from support.stand_in_gpus import with_gpus
from support.steps import SMALL, Reader, asked, launch

from shoal.client.steps import list_steps, signal_step
from shoal.client.terminal import PLACEHOLDER
from shoal.errors import Forbidden, InvalidArgument, NotFound
from shoal.protocol.execs import CHUNK_BYTES, WINDOW
from shoal.protocol.messages import TerminalSize
from shoal.records.jobs import Exit, JobSpec
from shoal.records.steps import Share
from shoal.resources import Resources

WAIT = "echo ready $$; while :; do sleep 0.05; done"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory = tmp_path_factory.mktemp("steps")
    with cluster_up(directory, TWO_NODES, env=with_gpus(directory)) as cluster:
        yield cluster


@pytest.fixture
def job(cluster):
    flags = {"workers": 2, "nodes": 2, "gpus": 2, "env": {"COLOUR": "red"}}
    cluster.await_running(job := cluster.submit("exec sleep 600", **flags), 2)
    yield job
    cluster.client.cancel(job)
    cluster.wait(job)


def steps_of(client, job):
    return list_steps(client._connection, [job])


def endings(cluster, job):
    return [
        (s.state, s.exit and (s.exit.code, s.exit.signal)) for s in steps_of(cluster.client, job)
    ]


def pid_of(reader, task=0):
    return int(reader.stdout[task].split()[1])


def test_tasks_run_on_their_workers_and_each_step_is_numbered_and_recorded(cluster, job):
    shares = Share(tasks=2, workers=(1,)), Share()
    with asked(cluster.client, job, *shares, name="first") as step:
        launch(step, "echo $SHOAL_WORKER $COLOUR; echo oh >&2; exit $0")
        reader = Reader(step)
        assert reader.finish() == ["1 red\n", "1 red\n", "0 red\n"]
    assert reader.stderr == dict.fromkeys(range(3), b"oh\n")
    assert {task: ending.code for task, ending in step.exits.items()} == {0: 0, 1: 1, 2: 2}
    with asked(cluster.client, job) as step:
        assert launch(step, "true").number == 1
        Reader(step).finish()
    assert endings(cluster, job) == [("failed", (2, None)), ("succeeded", (0, None))]
    first, second = steps_of(cluster.client, job)
    assert first.name == "first"
    assert first.started_at <= first.finished_at <= second.started_at


def test_a_task_may_have_its_own_variables_gpus_files_and_umask(cluster, job, tmp_path):
    (tmp_path / "in").write_text("given\n")
    share = Share(resources=Resources.of(0.25, gpus=1), workers=(1,))
    script = "echo ${COLOUR-none} $A $SHOAL_WORKER $CUDA_VISIBLE_DEVICES; cat >&2"
    visible = cluster.client.exec(job, ["printenv", "CUDA_VISIBLE_DEVICES"], worker=1)
    with asked(cluster.client, job, share) as first, asked(cluster.client, job, share) as second:
        launch(
            second,
            script,
            environment={"A": "b", "SHOAL_WORKER": "0", "PATH": os.defpath},
            inherits_environment=False,
            gpus=(1,),
            directory=str(tmp_path),
            stdin="in",
            stdout="new/out",
            stderr="new/out",
            umask=0o077,
        )
        assert Reader(second).finish() == [""]
        first.start()
    assert {step.placements[0].gpus for step in steps_of(cluster.client, job)} == {(0,), (1,)}
    gpu = visible.stdout.decode().strip().split(",")[1]
    assert (tmp_path / "new/out").read_text() == f"none b 1 {gpu}\ngiven\n"
    assert (tmp_path / "new/out").stat().st_mode & 0o777 == 0o600


def test_a_task_that_cannot_start_says_why(cluster, job):
    with asked(cluster.client, job) as step:
        launch(step, "true", stdout="/dev/null/out")
        Reader(step).finish()
    assert step.exits[0].never_started
    assert "cannot open '/dev/null/out'" in step.exits[0].reason


def test_a_step_waits_for_its_share_unless_it_overlaps(cluster, job):
    client, whole = cluster.client, Share(workers=(0,))
    with asked(client, job, whole) as first:
        first.start()
        with asked(client, job, whole) as second:
            reasons = []
            with pytest.raises(TimeoutError):
                second.start(reasons.append, timeout=0)
            assert "other steps are using" in reasons[0]
            with asked(client, job, whole, overlaps=True) as third, asked(client, job) as fourth:
                assert third.start().placements[0].worker.slot == 0
                assert fourth.start().placements[0].worker.slot == 1
            first.close()
            assert second.start().number == 3


def test_a_step_that_could_never_fit_is_refused(cluster, job):
    with (
        asked(cluster.client, job, Share(resources=Resources.of(2))) as step,
        pytest.raises(InvalidArgument, match="Ask for less"),
    ):
        step.start()
    assert steps_of(cluster.client, job) == []


def test_input_reaches_the_chosen_tasks_whole(cluster, job):
    data = random.Random(0).randbytes(3 * WINDOW)
    chunks = (data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES))
    with asked(cluster.client, job, Share(tasks=2), Share(tasks=2)) as step:
        launch(step, "[ $0 = 1 ] || sha256sum")
        step.feed(lambda: next(chunks, b""), [0, 1, 2])
        whole, empty = (f"{hashlib.sha256(each).hexdigest()}  -\n" for each in (data, b""))
        assert Reader(step).finish() == [whole, "", whole, empty]


def test_a_task_may_have_a_terminal(cluster, job):
    with asked(cluster.client, job) as step:
        launch(step, "stty size", terminal=TerminalSize(11, 22))
        assert Reader(step).finish() == ["11 22\r\n"]


def test_only_the_owner_runs_or_signals_a_step_and_others_see_no_secret_name(cluster, job):
    other = cluster.client_of("bob")
    with asked(other, job) as step, pytest.raises(Forbidden):
        step.start()
    with asked(cluster.client, job, name="KEY=hunter2") as step:
        step.start()
        with pytest.raises(Forbidden):
            signal_step(other._connection, job, 0, None)
    assert [step.name for step in steps_of(other, job)] == ["(unnamed)"]


def test_a_step_can_be_signalled_and_cancelled_while_its_job_goes_on(cluster, job):
    connection = cluster.client._connection
    with asked(cluster.client, job, Share(), Share()) as step:
        launch(step, f"trap 'echo one' USR1; trap 'echo two' USR2; {WAIT}")
        reader = Reader(step).until("ready", 2)
        step.send_signal(signal.SIGUSR1)
        reader.until("one", 2)
        signal_step(connection, job, 0, signal.SIGUSR2)
        reader.until("two", 2)
        signal_step(connection, job, 0, None)
        reader.finish()
    assert endings(cluster, job) == [("cancelled", (None, 9))]
    assert cluster.client.status(job).state == "running"
    with pytest.raises(NotFound, match="no running step 0"):
        signal_step(connection, job, 0, None)


def test_closing_a_step_ends_its_tasks(cluster, job):
    with asked(cluster.client, job) as step:
        launch(step, f"trap '' HUP; {WAIT}")
        pid = pid_of(Reader(step).until("ready"))
    wait_until(lambda: not is_alive(pid))
    assert endings(cluster, job) == [("cancelled", (None, 9))]


def test_a_stop_gives_tasks_their_grace_even_below_a_wrapper(cluster, job, tmp_path):
    (tmp_path / "save.py").write_text(
        "import signal, time\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [15])\n"
        "print('ready', flush=True); signal.sigwait([15]); time.sleep(1.5); print('saved')\n"
    )
    with asked(cluster.client, job, Share(), Share()) as step:
        launch(step, f"{sys.executable} {tmp_path}/save.py; echo went on")
        reader = Reader(step).until("ready", 2)
        cluster.client.cancel(job)
        assert reader.finish() == ["ready\nsaved\n"] * 2
    assert step.stop_reason.startswith("cancelled by")
    assert endings(cluster, job) == [("cancelled", (None, 15))]


def test_tasks_that_outlast_the_grace_are_reported_killed(cluster, job):
    with asked(cluster.client, job) as step:
        launch(step, f"trap '' TERM; {WAIT}")
        reader = Reader(step).until("ready")
        cluster.client._jobs.cancel(job, grace=0.2)
        reader.finish()
    assert step.exits[0].signal == 9
    assert "cancelled by" in step.exits[0].reason
    assert endings(cluster, job) == [("cancelled", (None, 9))]


def interactive(cluster):
    return cluster.client._jobs.submit(JobSpec(command=PLACEHOLDER, is_interactive=True))


def test_a_held_job_ends_as_its_holder_says_and_the_holder_is_no_step(cluster):
    job = interactive(cluster)
    with asked(cluster.client, job, holds_job=True) as holder:
        holder.start()
        with asked(cluster.client, job) as step:
            assert launch(step, "true").number == 0
            Reader(step).finish()
        holder.close(Exit(code=3))
    assert cluster.wait(job).failure.exit_code == 3
    assert endings(cluster, job) == [("succeeded", (0, None))]


def test_a_holder_learns_that_its_job_was_cancelled(cluster):
    with asked(cluster.client, job := interactive(cluster), holds_job=True) as holder:
        holder.start()
        cluster.client.cancel(job)
        assert holder.ended.wait(TIMEOUT)
    assert holder.reason.startswith("cancelled by")


def test_steps_and_all_their_output_outlast_a_killed_controller(cluster, job, tmp_path):
    script = f"""
        echo ready; until [ -e {tmp_path}/down ]; do sleep 0.05; done
        seq 300000; touch {tmp_path}/wrote$0; [ $0 = 1 ] || cat; exit 7
    """
    client, whole, held = cluster.client, Share(workers=(0,)), interactive(cluster)
    with (
        asked(client, job, Share(), Share()) as step,
        asked(client, held, holds_job=True) as holder,
    ):
        launch(step, script)
        holder.start()
        reader = Reader(step).until("ready", 2)
        with asked(client, job, whole) as waiting:
            cluster.kill()
            (tmp_path / "down").touch()
            wait_until(lambda: len(list(tmp_path.glob("wrote*"))) == 2)
            lines = iter([b"typed\n", b""])
            step.feed(lambda: next(lines))
            cluster.start()
            numbers = "".join(f"{number}\n" for number in range(1, 300001))
            assert reader.finish() == [f"ready\n{numbers}typed\n", f"ready\n{numbers}"]
            assert len(steps_of(cluster.client, job)) == 1
            step.close()
            assert waiting.start().number == 1
        holder.close(Exit(code=0))
    assert endings(cluster, job)[0] == ("failed", (7, None))
    assert cluster.wait(held).state == "succeeded"


CLIENT = """
import sys, shoal
from support.steps import *
with asked(shoal.Client(), sys.argv[1]) as step:
    launch(step, sys.argv[2])
    print(Reader(step).until("ready").stdout[0].split()[1].decode(), flush=True)
    step.ended.wait()
"""


def kill_client_of(cluster, job, script):
    """Run a task from a client that is then killed, and return the task's pid."""
    env = cluster.env | {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-c", CLIENT, job, script]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as client:
        pid = int(client.stdout.readline())
        client.kill()
    return pid


@pytest.mark.long
def test_a_step_ends_soon_after_its_client_is_killed(cluster, job):
    pid = kill_client_of(cluster, job, WAIT)
    wait_until(lambda: not is_alive(pid))
    assert endings(cluster, job) == [("cancelled", (None, 9))]


@pytest.mark.long
def test_tasks_keep_their_grace_when_the_stop_ends_their_client(cluster, job, tmp_path):
    kill_client_of(
        cluster, job, f"trap 'seq 300000; sleep 7; touch {tmp_path}/saved; exit' TERM; {WAIT}"
    )
    cluster.client._jobs.cancel(job, grace=10 * TIMEOUT)
    cluster.wait(job)
    assert (tmp_path / "saved").exists()


@pytest.mark.long
def test_a_task_whose_server_is_killed_is_reported_lost(cluster, job):
    with asked(cluster.client, job) as step:
        launch(step, "kill -9 $PPID")
        Reader(step).finish()
    assert step.exits[0].signal == 9
    assert "was lost" in step.exits[0].reason


@pytest.mark.long
def test_hundreds_of_tasks(cluster, job):
    with asked(cluster.client, job, Share(tasks=150), Share(tasks=150)) as step:
        launch(step, "echo $0; read line; echo $line")
        reader = Reader(step).until("\n", 300)
        lines = iter([b"go\n", b""])
        step.feed(lambda: next(lines))
        assert reader.finish() == [f"{task}\ngo\n" for task in range(300)]


@pytest.mark.long
def test_output_in_flight_is_neither_lost_nor_repeated_by_restarts(cluster, job):
    with asked(cluster.client, job, Share(resources=SMALL), Share(resources=SMALL)) as step:
        launch(step, "seq 3000000")
        reader = Reader(step)
        for end, mark in [(cluster.kill, 100_000), (cluster.stop, 900_000)]:
            reader.until(f"\n{mark}\n", 2)
            end()
            cluster.start()
        numbers = "".join(f"{number}\n" for number in range(1, 3_000_001))
        assert [text == numbers for text in reader.finish()] == [True, True]
