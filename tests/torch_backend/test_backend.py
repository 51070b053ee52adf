"""Real ranks run the scripts in ranks/, which hold most of the assertions."""

import json
import shutil
import subprocess

import pytest
from support.cli import clean_environment, shoal_run

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}


def gang(size, command, folder, *options, **env):
    run = shoal_run("-n", size, *options, "--", *command, cwd=folder, env=LOOPBACK | env)
    assert run.code == 0, run.stderr
    return run


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_operation_gives_the_right_answer(tmp_path, program, device):
    options = ["--max-restarts", 0]
    if device == "cuda":
        if not shutil.which("nvidia-smi") or pytest.importorskip("torch").cuda.device_count() < 3:
            pytest.skip("needs three GPUs")
        options += ["--gpus", 1]
    run = gang(3, program("operations"), tmp_path, *options, DEVICE=device)
    assert run.stdout.count("passed over") == 6


def test_ddp_has_the_bits_of_gloo(tmp_path, program):
    run = gang(2, program("ddp"), tmp_path, "--max-restarts", 0)
    assert run.stdout.count("matches") == 16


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


def test_a_torchrun_script_on_gloo_restarts_and_resumes(tmp_path, program):
    run = gang(2, program("resuming"), tmp_path, "--max-restarts", 1)
    assert run.count("worker_started") == 4
    assert run.stdout.count("attempt 1 resumes at step 3") == 2
    assert run.stdout.count("the same as an undisturbed run") == 2
    for rank in range(2):
        recorded = json.loads((tmp_path / f"error-{rank}.json").read_text())
        assert recorded["message"]["message"] == "ValueError: for the record"
