"""`Run` keeps its bits when random workers are killed at random points of the protocol."""

import json
import random
import sys

import pytest
from support import run_loop, training
from support.cli import shoal_run

STEPS = 14
FAULTS = 6
POINTS = "batch", "update", "barrier", "release", "message", "sync"


def random_faults(rng):
    """Return kills, of which some wait for another and so strike during its recovery."""
    faults = []
    for number in range(FAULTS):
        fault = {"at": rng.choice(POINTS)}
        if number and (fault["at"] == "sync" or rng.random() < 0.3):
            fault["after"] = rng.randrange(number)
        elif fault["at"] != "sync":
            fault |= {"step": rng.randrange(STEPS)}
            fault |= {} if fault["at"] == "update" else {"part": rng.randrange(2)}
        if fault["at"] != "release" and rng.random() < 0.5:
            fault["worker"] = rng.randrange(3)
        faults.append(fault)
    return faults


@pytest.mark.long
@pytest.mark.timeout(450)
@pytest.mark.parametrize(("seed", "workers"), [(0, "3:5"), (1, "1:4"), (2, "2:3")])
def test_random_kills_change_no_bit(tmp_path, seed, workers):
    faults = random_faults(random.Random(seed))
    options = {"checkpoint_every": 0.05, "checkpoint": "saves" if seed % 2 else None}
    settings = {"stop_at": STEPS - 1, "faults": faults, "options": options, "pause": 0.02}
    command = sys.executable, run_loop.__file__, json.dumps(settings)
    run = shoal_run(
        "-n", workers, "--max-restarts", 2 * FAULTS, "--", *command, cwd=tmp_path, timeout=400
    )
    assert run.code == 0, (faults, run)
    assert len(training.fired(tmp_path)) >= FAULTS // 2, faults
    assert len(run_loop.check_outcome(tmp_path)[0]["outcome"]["history"]) == STEPS
