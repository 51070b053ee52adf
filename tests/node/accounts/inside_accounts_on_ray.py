"""run_as_user with agents that are Ray actors."""

import subprocess
import sys
from pathlib import Path

import pytest
from ray.cluster_utils import Cluster as RayCluster
from support import counting
from support.accounts import PLACE
from support.owners import RUN_AS_USER, shared_cluster

from benchmarks.support import loopback


@pytest.fixture(scope="module")
def cluster():
    loopback.require_confinement()
    generate = [Path(sys.executable).with_name("ray"), "get-auth-token", "--generate"]
    subprocess.run(generate, check=True, capture_output=True)
    machines = RayCluster()
    try:
        machines.add_node(num_cpus=2, include_dashboard=False, object_store_memory=80 << 20)
        with shared_cluster(RUN_AS_USER, ["--ray", machines.address]) as cluster:
            yield cluster
    finally:
        machines.shutdown()


def test_a_shipped_elastic_job_trains_as_its_owner(cluster):
    (source := PLACE / "source").mkdir()
    train = counting.script("print(count(), os.getuid())")
    said = cluster.ana.output(train, workers="2:2", mode="elastic", ship=source)
    assert said.count(f"5 {cluster.ana.uid}") == 2


def test_a_user_who_has_no_account_is_refused_by_the_node(cluster):
    job = cluster.client_of("cy").submit(["true"])
    assert "'cy' has no Unix account" in cluster.wait(job).reason
