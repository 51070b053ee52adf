"""The `torch.distributed` backend, on real ranks. The scripts in ranks/ hold most assertions."""

import json
import os
import shutil
import subprocess

import pytest
from support.cli import clean_environment, shoal_run

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}


def gang(size, command, directory, *options, **env):
    run = shoal_run("-n", size, *options, "--", *command, cwd=directory, env=LOOPBACK | env)
    assert run.code == 0, run.stderr
    return run


@pytest.fixture(params=["cpu", "cuda"])
def on_device(request):
    """The command prefix that runs a rank on the CPU or on a GPU, which the ranks share."""
    if request.param == "cpu":
        return []
    if not shutil.which("nvidia-smi") or not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU")
    return ["env", "DEVICE=cuda", f"CUDA_VISIBLE_DEVICES={os.getenv('CUDA_VISIBLE_DEVICES', '0')}"]


def test_every_operation_gives_the_right_answer(tmp_path, program, on_device):
    run = gang(3, on_device + program("operations"), tmp_path, "--max-restarts", 0)
    assert run.stdout.count("passed over") == 6


def test_ddp_is_bitwise_identical_to_gloo(tmp_path, program, on_device):
    run = gang(2, on_device + program("ddp"), tmp_path, "--max-restarts", 0)
    assert run.stdout.count("matches") == 16


@pytest.mark.parametrize("on_device", ["cuda"], indirect=True)
def test_operations_follow_cuda_streams(tmp_path, program, on_device):
    run = gang(2, on_device + program("streams"), tmp_path, "--max-restarts", 0)
    assert run.stdout.count("passed") == 2


def test_a_dead_or_silent_peer_is_an_error_and_the_survivor_exits_cleanly(tmp_path, program):
    done = subprocess.run(
        program("faults"),
        cwd=tmp_path,
        env=clean_environment(tmp_path, LOOPBACK),
        capture_output=True,
        text=True,
        timeout=120,
    )
    cases = [
        "backward",
        "collective",
        "slow_call",
        "slow_message",
        "absent",
        "exit_in_flight",
    ]
    assert done.stdout.splitlines() == [f"{case} 0" for case in cases], done.stderr


@pytest.mark.long
def test_a_torchrun_script_on_gloo_restarts_and_resumes(tmp_path, program):
    run = gang(2, program("resuming"), tmp_path, "--max-restarts", 1)
    assert run.count("worker_started") == 4
    assert run.stdout.count("attempt 1 resumes at step 3") == 2
    assert run.stdout.count("the same as an undisturbed run") == 2
    for rank in range(2):
        recorded = json.loads((tmp_path / f"error-{rank}.json").read_text())
        assert recorded["message"]["message"] == "ValueError: for the record"
