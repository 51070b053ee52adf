"""Two mappers fail repeatedly while loading, as in Apache REEF's TestFailMapperEvaluatorsOnInit."""

import sys

from support.cli import shoal_run

SCRIPT = """
import os
import numpy as np
import shoal

def load(partition):
    with open(f"tries-{partition}", "a") as tries:
        tries.write(".")
        if partition in (2, 3) and tries.tell() <= 3:
            tries.flush()
            os._exit(1)

def update(state, total):
    number = shoal.current().iteration + 1
    assert (total == 8 * number).all()
    return shoal.Done(total) if number == 200 else np.full(100, number + 1, np.int32)

result = shoal.iterate(
    np.ones(100, np.int32), partitions=8, load=load, map=lambda state, data: state,
    update=update, iterations=200, chunk_bytes=8,
)
if result.is_leader:
    print(result.iterations, result.state.dtype, result.state.tolist())
"""


def run_with_restarts(directory, restarts):
    flags = ["-n", "9:9", "--max-restarts", restarts]
    return shoal_run(*flags, "--", sys.executable, "-c", SCRIPT, cwd=directory, timeout=170)


def test_two_mappers_fail_three_times_each(tmp_path):
    run = run_with_restarts(tmp_path, 3)
    assert run.code == 0, run
    assert run.count("worker_failed") == 6
    assert run.count("job_succeeded") == 1
    assert run.count("worker_succeeded") == 9
    assert run.stdout == f"[0] 200 int32 {[1600] * 100}\n"


def test_one_restart_fewer_fails_the_job(tmp_path):
    run = run_with_restarts(tmp_path, 2)
    assert run.code == 1
    assert run.count("job_failed") == 1
    assert "failed 3 times, and --max-restarts allows 2 restarts" in run.stderr
