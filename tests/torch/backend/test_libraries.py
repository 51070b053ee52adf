"""What torch's own libraries and accelerate do on Gloo, they do on the `shoal` backend."""

from importlib.util import find_spec

import pytest
from support.cli import shoal_run

USES = [
    "backend_object",
    "device_id",
    "backend_for_one_device",
    "subgroups",
    "monitored_barrier",
    "checkpoint",
    "asynchronous_checkpoint",
    "state_broadcast_from_rank_0",
    "zero_redundancy_optimizer",
    "join_that_counts_the_remaining_ranks",
    "functional_collectives",
    "differentiable_collectives",
    "tensor_parallelism",
    "accelerate",
]


@pytest.fixture(scope="module")
def output(tmp_path_factory, program):
    """What one gang printed as it tried every use, since importing these libraries is slow."""
    if find_spec("accelerate") is None:
        pytest.skip("accelerate is not installed")
    run = shoal_run(
        *("-n", 2, "--max-restarts", 0, "--", *program("libraries")),
        cwd=tmp_path_factory.mktemp("libraries"),
        env={"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1},
    )
    assert run.code == 0, run.stderr
    return run.stdout


@pytest.mark.parametrize("use", USES)
def test_the_result_is_the_same_as_on_gloo(output, use):
    assert output.count(f"[{use}] matches") == 2, output
