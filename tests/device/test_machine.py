"""On a real GPU: that shoal counts GPUs as CUDA does, and which of them a worker sees."""

import shutil
import subprocess
import sys

import pytest
from support.cli import shoal_run

from shoal.engines.machine import count_gpus


@pytest.fixture
def uuids(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    done = shutil.which(query[0]) and subprocess.run(query, capture_output=True, text=True)
    if not done or done.returncode:
        pytest.skip("needs a GPU")
    return done.stdout.split()


ASK_CUDA = """
import ctypes
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""


def test_the_count_is_that_of_cuda(uuids, monkeypatch):
    assert count_gpus() == len(uuids)
    for visible in ["", "0", "-1", "0,-1,1", "0,99", "99,0", "NoDevFiles", uuids[0]]:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert count_gpus() == int(subprocess.check_output([sys.executable, "-c", ASK_CUDA]))


def test_a_worker_sees_the_gpus_that_it_asked_for(uuids, tmp_path):
    for gpus, env in [(0, {}), (1, {}), (1, {"CUDA_VISIBLE_DEVICES": uuids[-1]})]:
        run = shoal_run("--gpus", gpus, "--", sys.executable, "-c", ASK_CUDA, cwd=tmp_path, env=env)
        assert (run.code, run.stdout, run.stderr) == (0, f"{gpus}\n", "")
    run = shoal_run("--gpus", len(uuids) + 1, "--", "true", cwd=tmp_path)
    assert f"this machine has {len(uuids)}" in run.stderr
