"""Tests of a batch script's steps when the controller restarts, and when the job is stopped."""

import os
import signal

import pytest
from support.cli import wait_until
from support.slurm import slurm_up


def test_a_batch_job_keeps_its_steps_and_their_output_through_a_restart(slurm):
    script = """
        srun bash -c 'echo up; until [ -e down ]; do sleep 0.05; done; echo on; touch on$$'
        srun -N1 -n1 bash -c 'echo step $SLURM_STEP_ID'
    """
    job = slurm.sbatch(script, "-N2")
    wait_until(lambda: slurm.read(f"slurm-{job}.out") == "up\nup\n")
    slurm.cluster.kill()
    slurm.write("down", "")
    wait_until(lambda: len(list(slurm.directory.glob("on*"))) == 2)
    slurm.cluster.start()
    assert slurm.output(job) == "up\nup\non\non\nstep 1\n"
    assert slurm.wait(job).state == "succeeded"


def test_tasks_on_every_node_get_the_jobs_signals_and_its_grace(slurm):
    task = """
        trap 'echo usr1' USR1
        trap 'sleep 1; echo saved; exit 0' TERM
        echo up; while :; do sleep 0.05 & wait; done
    """
    slurm.write("task.sh", task)
    job = slurm.sbatch("srun bash task.sh; echo went on", "-N2")

    def count(line):
        return slurm.read(f"slurm-{job}.out").splitlines().count(line)

    wait_until(lambda: count("up") == 2)
    slurm.ok("scancel", "--signal=USR1", job)
    wait_until(lambda: count("usr1") == 2)
    slurm.ok("scancel", job)
    assert slurm.wait(job).state == "cancelled"
    assert [count("usr1"), count("saved"), count("went on")] == [2, 2, 0]


@pytest.mark.long
@pytest.mark.parametrize("fault", ["drain", "loss", "loss with the controller down"])
def test_a_job_that_loses_its_first_node_gives_the_other_tasks_their_grace(tmp_path, fault):
    task = """
        trap 'sleep 0.5; touch saved-$SLURM_NODEID; exit 0' TERM
        echo >> up; while :; do sleep 0.05 & wait; done
    """
    script = '[ -n "$SLURM_RESTART_COUNT" ] || srun bash task.sh; srun true'
    with slurm_up(tmp_path) as slurm:
        slurm.write("task.sh", task)
        job = slurm.sbatch(script, "-N2")
        wait_until(lambda: slurm.read("up") == "\n\n")
        first = slurm.client.status(job).workers[0].node
        agent = next(node.pid for node in slurm.client.nodes() if node.name == first)
        if fault == "drain":
            slurm.client.drain(first, force=True)
            slurm.client.resume(first)
        elif fault == "loss":
            os.kill(agent, signal.SIGKILL)
        else:
            slurm.cluster.kill()
            os.kill(agent, signal.SIGKILL)
            slurm.cluster.start()
        status = slurm.wait(job)
        assert (status.state, status.requeues) == ("succeeded", 1)
        assert (tmp_path / "saved-1").exists()
        rows = slurm.ok("sacct", "-DnP", "-o", "JobID,State", "-j", job).split()
        ended = "COMPLETED" if fault == "drain" else "CANCELLED"  # a drain lets both tasks exit 0
        assert {f"{job}.0|{ended}", f"{job}.1|COMPLETED"} <= set(rows), rows
