"""dask-jobqueue. Dask looks up its route to the internet, so this runs in a network namespace."""

import json

import pytest
from support.cli import wait_until

from benchmarks.support.loopback import require_confinement


@pytest.fixture(autouse=True)
def _confined():
    require_confinement()


def test_a_cluster_scales_up_and_down(slurm):
    sizes = json.loads(slurm.ok("python", "with_dask.py", timeout=150))
    assert [len(size["workers"]) for size in sizes] == [1, 3, 1]
    assert [size["queued"] for size in sizes] == [size["workers"] for size in sizes]
    assert [size["total"] for size in sizes] == [210] * 3
    wait_until(lambda: not slurm.ok("squeue", "-h"))
    for job in sizes[1]["workers"]:
        assert "Registered to" in slurm.read(f"logs/dask-worker-{job}.err")


def test_the_tasks_of_a_step_form_a_cluster(slurm):
    job = slurm.sbatch("srun python with_dask_runner.py", "--nodes=2", "--ntasks=4")
    assert "workers: 2 3\n" in slurm.output(job)
