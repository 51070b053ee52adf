"""`srun` and `salloc` on a real cluster."""

import os
import pty
import signal
from contextlib import suppress

import pytest
from support.cli import wait_until
from support.cluster import is_alive

WHO = "sh -c 'echo $SLURM_STEP_ID $SLURM_NODEID $SLURM_LOCALID $SLURM_NTASKS $SHOAL_WORKER $A'"


def last_job(slurm):
    return slurm.wait(slurm.client.jobs()[-1].id)


def test_steps_in_a_batch_job(slurm):
    job = slurm.sbatch(f"""
        #SBATCH -N2 -n3 --gpus-per-task=1
        export A=later
        srun -l {WHO} | sort
        srun -N1 -n1 -w $(scontrol show hostnames | tail -1) {WHO}
        srun -l printenv CUDA_VISIBLE_DEVICES | sort | head -2 | cut -c4- | uniq | wc -l
        echo in | srun cat
        srun sh -c 'exit $((SLURM_PROCID * 2))' 2>/dev/null; echo $?
    """)
    assert slurm.output(job).splitlines() == [
        *["0: 0 0 0 3 0 later", "1: 0 0 1 3 0 later", "2: 0 1 0 3 1 later"],
        *["1 0 0 1 1 later", "2", "in", "in", "in", "4"],
    ]
    assert slurm.wait(job).state == "succeeded"


def test_output_files_follow_the_jobs_open_mode(slurm):
    slurm.write("0.log", "old\n")
    job = slurm.sbatch("""
        #SBATCH -n2 --open-mode=append
        srun -o %t.log -e new/%s-%t.err sh -c 'echo $SLURM_PROCID; echo bad >&2'
        srun -l -o 1.log --open-mode=truncate -i 0.log sh -c 'head -1 >&2'
    """)
    assert slurm.output(job) == ""
    assert (slurm.read("0.log"), slurm.read("new/0-1.err")) == ("old\n0\n", "bad\n")
    assert sorted(slurm.read("1.log").splitlines()) == ["0: old", "1: old"]


def test_a_step_waits_for_another_unless_they_are_exact_or_overlap(slurm):
    job = slurm.sbatch("""
        #SBATCH -n2
        srun -n1 --exact sh -c 'touch up; until [ -e go ]; do sleep 0.05; done; echo first' &
        until [ -e up ]; do sleep 0.05; done
        srun -n1 --exact echo exact
        srun -n1 --overlap echo overlap
        srun -n1 echo whole 2>waiting &
        until [ -s waiting ]; do sleep 0.05; done
        touch go; wait
    """)
    assert slurm.output(job).split() == ["exact", "overlap", "first", "whole"]
    assert "step creation temporarily disabled" in slurm.read("waiting")


def test_a_lone_srun_is_a_job_that_ends_as_its_tasks_do(slurm):
    done = slurm.run(
        "srun", "-N2", "sh", "-c", "echo $SLURM_JOB_NAME $RANK$SLURM_NNODES; exit $SLURM_PROCID"
    )
    assert (done.returncode, done.stdout) == (1, "sh 2\nsh 2\n")
    assert "task 1: Exited with exit code 1" in done.stderr
    assert (last_job(slurm).state, last_job(slurm).failure.exit_code) == ("failed", 1)


@pytest.mark.parametrize(
    ("option", "code"), [("-K", 143), pytest.param("--wait=1", 137, marks=pytest.mark.long)]
)
def test_one_tasks_failure_can_end_the_others(slurm, option, code):
    task = "[ $SLURM_PROCID = 0 ] && exit 3; exec sleep 600"
    done = slurm.run("srun", "-n2", option, "sh", "-c", task)
    assert (done.returncode, "Terminating StepId=" in done.stderr) == (code, True)


def test_salloc_runs_its_command_here_with_steps_on_the_nodes(slurm):
    done = slurm.run(
        "salloc", "-N2", "sh", "-c", "echo x$SHOAL_NODE; srun printenv SHOAL_NODE | sort; exit 5"
    )
    job = last_job(slurm)
    assert (done.returncode, done.stdout.split(), job.failure.exit_code) == (
        5,
        ["x", "n1", "n2"],
        5,
    )
    assert done.stderr.splitlines()[-2:] == [
        f"salloc: Granted job allocation {job.id}",
        f"salloc: Relinquishing job allocation {job.id}",
    ]


def test_a_pty_is_a_terminal_on_the_node(slurm):
    ours, theirs = pty.openpty()
    shown = b""
    with slurm.popen("srun", "--pty", "sh", stdin=theirs, stdout=theirs, stderr=theirs) as srun:
        os.close(theirs)
        os.write(ours, b"test -t 0 && echo name=$SLURM_JOB_NAME; exit 4\n")
        with suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
        assert srun.wait(60) == 4
    os.close(ours)
    assert b"name=sh\r" in shown


@pytest.mark.long
@pytest.mark.parametrize(
    ("command", "code"), [("no-such-program", 2), ("/etc/passwd", 13)], ids=["absent", "no-x-bit"]
)
def test_a_program_that_cannot_start_gives_its_errno(slurm, command, code):
    done = slurm.run("srun", command)
    assert (done.returncode, command in done.stderr) == (code, True)


@pytest.mark.long
def test_the_first_ctrl_c_only_reports_and_the_second_aborts(slurm):
    with slurm.popen("srun", "sh", "-c", "echo $$; exec sleep 600") as srun:
        pid = int(srun.stdout.readline())
        srun.send_signal(signal.SIGINT)
        assert "one more within 1 sec" in srun.stderr.readline()
        assert is_alive(pid)
        wait_until(lambda: srun.send_signal(signal.SIGINT) or srun.poll() is not None)
    assert not is_alive(pid)
    assert last_job(slurm).state == "cancelled"


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_the_end_of_srun_ends_its_tasks_and_its_job(slurm, number):
    with slurm.popen("srun", "sh", "-c", "echo $$; exec sleep 600") as srun:
        pid = int(srun.stdout.readline())
        srun.send_signal(number)
        assert last_job(slurm).state == "cancelled"
    wait_until(lambda: not is_alive(pid))


@pytest.mark.long
def test_tasks_keep_their_grace_and_their_output_when_the_job_is_cancelled(slurm):
    slurm.write(
        "task.py",
        """
        import signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        print("up", flush=True)
        signal.sigwait([signal.SIGTERM])
        time.sleep(1)
        print("saved")
        """,
    )
    job = slurm.sbatch("srun -K python task.py", "-N2")
    wait_until(lambda: slurm.read(f"slurm-{job}.out").count("up") == 2)
    slurm.ok("scancel", job)
    assert slurm.output(job).count("saved") == 2


@pytest.mark.long
def test_an_allocation_without_a_shell_takes_steps_by_its_id(slurm):
    job = slurm.run("salloc", "--no-shell", "-N2", "--exclusive").stderr.split()[-1]
    assert slurm.ok("srun", "--jobid", job, "-n8", "printenv", "SLURM_JOB_ID").split() == [job] * 8
    assert "Requested nodes are busy" in slurm.refused("srun", "--immediate", "true")
    with slurm.popen("srun", "true") as waiting:
        assert "queued and waiting for resources" in waiting.stderr.readline()
        waiting.send_signal(signal.SIGINT)
        assert "has been revoked" in waiting.stderr.readline()
    assert last_job(slurm).state == "cancelled"
    slurm.cancel_all()
    assert f"job {job} has expired" in slurm.refused("srun", "true", env={"SLURM_JOB_ID": job})


@pytest.mark.long
def test_a_closed_pipe_ends_the_step_quietly(slurm):
    done = slurm.run("bash", "-c", "srun -n2 yes | head -1")
    assert (done.stdout, done.stderr) == ("y\n", "")
    assert last_job(slurm).state == "cancelled"
