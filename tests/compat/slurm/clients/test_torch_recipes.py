"""The usual batch scripts for torchrun, accelerate and Lightning."""

import re
import socket
import time

import pytest
from support.cli import wait_until

PACKAGES = ["accelerate", "lightning"]

pytestmark = [pytest.mark.long, pytest.mark.timeout(400)]

HEADER = """\
#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task=4
#SBATCH --time=0:10:00
"""
RENDEZVOUS = """
nodes=( $( scontrol show hostnames $SLURM_JOB_NODELIST ) )
head_ip=$(srun --nodes=1 --ntasks=1 -w "${nodes[0]}" hostname --ip-address | cut -d' ' -f1)
srun torchrun --nnodes 2 --nproc_per_node 2 --rdzv_id $RANDOM --rdzv_backend c10d \
    --rdzv_endpoint $head_ip:$PORT with_torchrun.py
"""
RENDEZVOUS_BY_NAME = """
head=$(scontrol show hostnames | head -n 1)
srun torchrun --nnodes $SLURM_NNODES --nproc_per_node $SLURM_GPUS_ON_NODE --rdzv_id $SLURM_JOB_ID \
    --rdzv_backend c10d --rdzv_endpoint $head:$PORT with_torchrun.py
"""
STATIC = """
export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun --wait=60 --kill-on-bad-exit=1 --jobid $SLURM_JOB_ID bash -c 'torchrun \
    --nnodes $SLURM_NNODES --nproc_per_node 2 --node_rank $SLURM_PROCID \
    --master_addr $MASTER_ADDR --master_port $PORT with_torchrun.py'
"""
ACCELERATE = """
export HEAD=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n 1)
srun --label bash -c 'accelerate launch --multi_gpu --num_processes 4 \
    --num_machines $SLURM_NNODES --machine_rank $SLURM_NODEID \
    --main_process_ip $HEAD --main_process_port $PORT with_torchrun.py'
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def succeeded(slurm, job):
    """Wait for a job, which must succeed, and return its output."""
    status = slurm.client.wait(job, 300)
    assert status.state == "succeeded", slurm.output(job)
    return slurm.output(job)


@pytest.mark.parametrize(
    "body",
    [RENDEZVOUS, RENDEZVOUS_BY_NAME, STATIC, ACCELERATE],
    ids=["c10d by address", "c10d by name", "static ranks", "accelerate"],
)
def test_two_nodes_form_one_process_group(slurm, body):
    output = succeeded(slurm, slurm.sbatch(HEADER + body, env={"PORT": free_port()}))
    found = sorted(re.findall(r"rank (\d) of 4, sum 6, on node (\d)", output))
    assert [rank for rank, _ in found] == ["0", "1", "2", "3"], output
    assert [node for _, node in found] in (["0", "0", "1", "1"], ["1", "1", "0", "0"])


def assert_it_resumed(slurm, job, ranks):
    output = succeeded(slurm, job)
    starts = [int(step) for step in re.findall(rf"rank \d of {ranks} from step (\d+)", output)]
    assert starts == [0] * ranks + [3] * ranks, output
    assert [path.name for path in slurm.directory.glob("*.ckpt")] == ["hpc_ckpt_1.ckpt"]
    assert slurm.ok("sacct", "-DXnP", "-o", "State", "-j", job).split() == ["REQUEUED", "COMPLETED"]


def test_lightning_requeues_itself_before_its_limit(slurm):
    script = """
        #SBATCH --ntasks-per-node=1
        #SBATCH --time=1:00:00
        #SBATCH --signal=SIGUSR1@300
        #SBATCH --open-mode=append
        srun python -u with_lightning.py
    """
    job = slurm.sbatch(script)
    # Lightning may take a minute to start, so the limit is near only while the first run trains.
    wait_until((slurm.directory / "training-0").exists, timeout=150)
    slurm.client.update(job, time_limit=time.time() - slurm.client.status(job).started_at + 301)
    wait_until((slurm.directory / "hpc_ckpt_1.ckpt").exists)
    slurm.client.update(job, time_limit="1h")
    assert_it_resumed(slurm, job, ranks=1)


def test_every_rank_of_lightning_gets_the_signal(slurm):
    flags = ["--nodes=2", "--ntasks-per-node=1", "--open-mode=append"]
    job = slurm.sbatch("srun python -u with_lightning.py", *flags, env={"MASTER_PORT": free_port()})
    wait_until(lambda: len(list(slurm.directory.glob("training-*"))) == 2, timeout=150)
    slurm.ok("scancel", "--signal=USR1", job)
    assert_it_resumed(slurm, job, ranks=2)
