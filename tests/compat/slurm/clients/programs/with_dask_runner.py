"""Makes a Dask cluster of the tasks of an `srun`, and prints the ranks of its workers."""

import os

from dask_jobqueue.slurm import SLURMRunner
from distributed import Client

with (
    SLURMRunner(scheduler_file="scheduler-{job_id}.json") as runner,
    Client(runner) as client,
):
    client.wait_for_workers(runner.n_workers)
    print("workers:", *sorted(client.run(os.getenv, "SLURM_PROCID").values()))
