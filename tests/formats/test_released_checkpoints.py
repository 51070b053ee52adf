"""`iterate`, `train` and `Run` resume from released checkpoints. The scripts check them."""

import json
import subprocess
import sys

import pytest
from formats.released import HERE, resume
from support.cli import TIMEOUT, clean_environment


def test_iterate_restores_every_kind_of_value(tmp_path):
    resume("resume_iterate.py", "iterate-1.safetensors", tmp_path)


def test_train_restores_the_model_the_optimizer_and_every_kind_of_scheduler_state(tmp_path):
    pytest.importorskip("torch")
    resume("resume_train.py", "train-1.safetensors", tmp_path, "--scheduler")


def test_train_resumes_without_a_scheduler(tmp_path):
    pytest.importorskip("torch")
    resume("resume_train.py", "train-no-scheduler-1.safetensors", tmp_path)


def test_a_run_restores_every_kind_of_entry_and_its_place_in_the_epoch(tmp_path):
    pytest.importorskip("torch")
    resume("resume_run.py", "run-1.safetensors", tmp_path)


def test_train_gives_the_released_bits_so_that_a_resumed_run_ends_as_it_would_have(tmp_path):
    pytest.importorskip("torch")
    options = {"cwd": tmp_path, "env": clean_environment(tmp_path), "timeout": TIMEOUT}
    printed = subprocess.check_output([sys.executable, HERE / "train_bits.py"], **options)
    assert json.loads(printed) == json.loads((HERE / "train-bits-1.json").read_text())
