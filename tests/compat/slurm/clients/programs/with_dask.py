"""Scales a `SLURMCluster` up and down, and prints as JSON what was running at each size."""

import json
import os
import subprocess
import time

from dask_jobqueue import SLURMCluster
from distributed import Client


def queued():
    return sorted(subprocess.check_output(["squeue", "-h", "-o", "%i"], text=True).split())


def scale(cluster, client, jobs):
    cluster.scale(jobs=jobs)
    while len(client.nthreads()) != jobs or len(queued()) != jobs:
        time.sleep(0.2)
    workers = client.run(os.getenv, "SLURM_JOB_ID")
    total = sum(client.gather(client.map(abs, range(-20, 0), pure=False)))
    return {"queued": queued(), "workers": sorted(workers.values()), "total": total}


if __name__ == "__main__":
    with (
        SLURMCluster(cores=1, memory="1GB", interface="lo", log_directory="logs") as cluster,
        Client(cluster) as client,
    ):
        sizes = [scale(cluster, client, jobs) for jobs in (1, 3, 1)]
    print(json.dumps(sizes))
