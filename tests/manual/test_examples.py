"""Tests that run the demo and the scripts in examples/, and check their results."""

import difflib
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.cli import clean_environment, shoal_run

EXAMPLES = Path(__file__).parents[2] / "examples"


def python(script, cwd):
    command = [sys.executable, EXAMPLES / script]
    options = {"cwd": cwd, "env": clean_environment(cwd), "stderr": subprocess.STDOUT}
    return subprocess.check_output(command, text=True, **options)


@pytest.fixture
def run_here(tmp_path, monkeypatch, capsys):
    """A function that runs an example in this process, and returns its variables and output."""

    def run(script, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # on a busy machine, more would spin
        try:
            variables = runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        finally:
            torch.set_num_threads(threads)
        return variables, capsys.readouterr().out

    return run


def changed_lines(script):
    """Count the lines that a port adds, removes or alters, apart from indentation and blanks."""
    stock, ported = (
        [line.strip() for line in path.read_text().splitlines() if line.strip()]
        for path in (EXAMPLES / "stock" / script, EXAMPLES / script)
    )
    edits = difflib.SequenceMatcher(None, stock, ported, autojunk=False).get_opcodes()
    return sum(max(b - a, d - c) for kind, a, b, c, d in edits if kind != "equal")


@pytest.mark.parametrize(("script", "count"), [("classifier.py", 8), ("dcgan.py", 12)])
def test_a_port_changes_as_many_lines_as_the_manual_says(script, count):
    assert changed_lines(script) == count


@pytest.mark.parametrize("script", ["stock/classifier.py", "digits.py"])
def test_it_learns_the_digits(script, run_here):
    _, output = run_here(script)
    assert float(re.findall(r"accuracy ([\d.]+)%", output)[-1]) >= 95


def distance_from_the_mean_digit(gan):
    drawn = gan["net_g"](torch.randn(500, gan["args"].latent, 1, 1))
    return (drawn.mean(0) - gan["images"].mean(0)).abs().mean().item()


@pytest.mark.parametrize(
    "script", [pytest.param("stock/dcgan.py", marks=pytest.mark.long), "dcgan.py"]
)
def test_the_gan_learns_where_digits_have_ink(script, run_here):
    before, after = (run_here(script, "--epochs", epochs)[0] for epochs in ("0", "3"))
    assert distance_from_the_mean_digit(after) < distance_from_the_mean_digit(before) / 2


@pytest.mark.long
def test_the_gan_is_the_same_alone_and_on_workers(tmp_path, run_here):
    alone = re.findall(r"digest \w+", run_here("dcgan.py", "--epochs", "1")[1])
    command = [sys.executable, EXAMPLES / "dcgan.py", "--epochs", "1"]
    run = shoal_run("-n", "2:2", "--", *command, cwd=tmp_path)
    assert run.code == 0, run
    assert len(alone) == 1
    assert re.findall(r"digest \w+", run.stdout) == alone * 2


def test_the_demo_learns_digits_and_is_bitwise_identical_after_a_kill(tmp_path):
    output = python("demo.py", tmp_path)
    assert float(re.search(r"accuracy +([\d.]+)%", output)[1]) >= 95
    assert float(re.search(r"stall +(\S+) s", output)[1]) > 0
    disturbed, undisturbed = re.findall(r"\b[0-9a-f]{64}\b", output)
    assert disturbed == undisturbed
    assert "Warning" not in output


def test_kmeans_converges_to_the_same_centres_alone_and_on_workers(tmp_path):
    alone = python("kmeans.py", tmp_path)
    assert 1 < int(re.search(r"after (\d+) iterations", alone)[1]) < 100
    centres = np.array(re.findall(r"centre (\S+) (\S+)", alone), float)
    np.testing.assert_allclose(centres, [[-4, 0], [0, 5], [4, 0]], atol=0.05)
    run = shoal_run("-n", "2:3", "--", sys.executable, EXAMPLES / "kmeans.py", cwd=tmp_path)
    assert run.code == 0, run
    assert re.sub(r"(?m)^\[\d\] ", "", run.stdout) == alone
