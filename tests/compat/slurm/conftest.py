"""The cluster that the tests of Slurm's commands share."""

import pytest
from support.slurm import Slurm, slurm_up


@pytest.fixture(scope="module")
def slurm_cluster(tmp_path_factory):
    """Nodes n1 and n2, each with 4 CPUs, 8 GiB and 2 stand-in GPUs."""
    with slurm_up(tmp_path_factory.mktemp("cluster")) as slurm:
        yield slurm.cluster


@pytest.fixture
def slurm(slurm_cluster, tmp_path):
    """A shell in the test's own directory. The jobs that the test leaves are cancelled."""
    shell = Slurm(slurm_cluster, tmp_path)
    yield shell
    shell.cancel_all()
