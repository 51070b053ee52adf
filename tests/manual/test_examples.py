"""Tests that run the demo and the k-means script in examples/, and check their results."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from support.cli import clean_environment, shoal_run

EXAMPLES = Path(__file__).parents[2] / "examples"


def python(script, cwd):
    command = [sys.executable, EXAMPLES / script]
    return subprocess.check_output(command, cwd=cwd, env=clean_environment(cwd), text=True)


def test_the_demo_learns_digits_and_is_bitwise_identical_after_a_kill(tmp_path):
    output = python("demo.py", tmp_path)
    assert float(re.search(r"accuracy +([\d.]+)%", output)[1]) >= 95
    assert float(re.search(r"stall +(\S+) s", output)[1]) > 0
    disturbed, undisturbed = re.findall(r"\b[0-9a-f]{64}\b", output)
    assert disturbed == undisturbed


def test_kmeans_converges_to_the_same_centres_alone_and_on_workers(tmp_path):
    alone = python("kmeans.py", tmp_path)
    assert 1 < int(re.search(r"after (\d+) iterations", alone)[1]) < 100
    centres = np.array(re.findall(r"centre (\S+) (\S+)", alone), float)
    np.testing.assert_allclose(centres, [[-4, 0], [0, 5], [4, 0]], atol=0.05)
    run = shoal_run("-n", "2:3", "--", sys.executable, EXAMPLES / "kmeans.py", cwd=tmp_path)
    assert run.code == 0, run
    assert re.sub(r"(?m)^\[\d\] ", "", run.stdout) == alone
