"""Tests of a batch script's steps when the controller restarts, and when the job is stopped."""

from support.cli import wait_until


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
