"""A batch job on two Ray hosts, which are network namespaces on a bridge with no route out."""

import os
import secrets

from engines.ray.inside_bridge import start_ray
from support.cli import wait_until
from support.cluster import cluster_up
from support.engine_contract import up_nodes
from support.hosts import HEAD, add_bridge, add_host
from support.slurm import Slurm

from benchmarks.support import loopback

SCRIPT = """
    #SBATCH -N2 --export=NONE
    for host in $({bin}/scontrol show hostnames); do getent ahostsv4 $host | head -1; done
    {bin}/srun sh -c 'echo task on $SHOAL_NODE_ADDRESS; {bin}/squeue -h -o %T'
"""


def test_its_hosts_resolve_and_its_tasks_reach_the_controller(tmp_path, monkeypatch):
    loopback.require_confinement()
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")  # it would keep Ray to loopback
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    add_bridge()
    start_ray(HEAD, "--head", "--include-dashboard=false")
    there = add_host(2, f"{os.environ['RAY_TMPDIR']}/ray")
    start_ray("10.99.0.2", f"--address={HEAD}:6379", there=there)
    flags = ["--ray", f"{HEAD}:6379", "--host", "0.0.0.0", "--insecure"]
    with cluster_up(tmp_path, flags=flags) as cluster:
        wait_until(lambda: len(up_nodes(cluster)) == 2)
        cluster.ok("slurm", "install", tmp_path / "bin")
        slurm = Slurm(cluster, tmp_path)
        output = slurm.output(job := slurm.sbatch(SCRIPT.format(bin=tmp_path / "bin")))
        assert slurm.wait(job).state == "succeeded", output
    lines = output.splitlines()
    assert sorted(line.split()[0] for line in lines[:2]) == [HEAD, "10.99.0.2"], output
    assert sorted(lines[2:]) == ["RUNNING", "RUNNING", f"task on {HEAD}", "task on 10.99.0.2"]
