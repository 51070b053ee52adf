"""Uses of submitit. The argument names one, and what it finds is printed as JSON."""

import json
import os
import socket
import sys
import time
from pathlib import Path

import submitit


def executor(**parameters):
    made = submitit.AutoExecutor(folder="logs/%j")
    assert made.cluster == "slurm"
    made.update_parameters(**parameters)
    return made


def wait_until(condition):
    while not condition():
        time.sleep(0.3)


def final_state(job):
    wait_until(lambda: job.watcher.is_done(job.job_id, mode="force"))
    return job.state


def square(number):
    print("squaring", number)
    return number * number, submitit.JobEnvironment().job_id


def array():
    jobs = executor(slurm_array_parallelism=2, mem_gb=0.5).map_array(square, [2, 3, None])
    return {
        "ids": [job.job_id for job in jobs],
        "states": [final_state(job) for job in jobs],
        "results": [job.result() for job in jobs[:2]],
        "stdout": jobs[1].stdout(),
        "error": str(jobs[2].exception()),
    }


def place():
    job = submitit.JobEnvironment()
    for host in job.hostnames:
        socket.gethostbyname(host)
    print("I am task", job.global_rank)
    return {
        "ranks": [job.global_rank, job.node, job.local_rank],
        "sizes": [job.num_tasks, job.num_nodes, len(job.hostnames)],
        "gpus": os.environ["CUDA_VISIBLE_DEVICES"],
    }


def two_nodes():
    job = executor(nodes=2, tasks_per_node=2, gpus_per_node=2, cpus_per_task=2).submit(place)
    return {
        "state": final_state(job),
        "results": job.results(),
        "stdout": [job.task(rank).stdout() for rank in range(4)],
    }


def sum_of_ranks():
    import torch
    import torch.distributed as dist

    submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
    dist.init_process_group("gloo")
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    dist.destroy_process_group()
    return total.item()


def distributed():
    return executor(nodes=2, tasks_per_node=1).submit(sum_of_ranks).results()


class Counter(submitit.helpers.Checkpointable):
    """Counts until it is stopped. Once it has been restored, it returns the count."""

    count = 0

    def __call__(self):
        rank = submitit.JobEnvironment().global_rank
        if self.count:
            print("resumed")
            return self.count, os.environ["SLURM_RESTART_COUNT"]
        print("started")
        while True:
            self.count += 1
            Path(f"counting-{rank}").touch()
            time.sleep(0.05)


def outcome(job):
    state = final_state(job)
    return {"id": job.job_id, "state": state, "results": job.results(), "stdout": job.stdout()}


def time_limit():
    return outcome(executor(timeout_min=1, slurm_signal_delay_s=50).submit(Counter()))


def preempted():
    job = executor(timeout_min=60, nodes=2, tasks_per_node=1).submit(Counter())
    wait_until(lambda: Path("counting-0").exists() and Path("counting-1").exists())
    job._interrupt()  # submitit's own way to rehearse a preemption
    return outcome(job)


def requeued_element():
    made = executor()
    with made.batch():
        jobs = [made.submit(Counter()), made.submit(square, 3)]
    wait_until(Path("counting-0").exists)
    jobs[0]._interrupt(timeout=True)
    return [outcome(job) for job in jobs]


def cancelled():
    job = executor(slurm_additional_parameters={"hold": True}).submit(square, 1)
    before = job.get_info()["State"]
    job.cancel()
    return [before, final_state(job)]


def short_limit():
    return outcome(executor(timeout_min=1).submit(time.sleep, 2))


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
