"""`iterate` and `train` resume from released checkpoints. The scripts hold the assertions."""

import pytest
from formats.released import resume


def test_iterate_restores_every_kind_of_value(tmp_path):
    resume("resume_iterate.py", "iterate-1.safetensors", tmp_path)


def test_train_restores_the_model_the_optimizer_and_every_kind_of_scheduler_state(tmp_path):
    pytest.importorskip("torch")
    resume("resume_train.py", "train-1.safetensors", tmp_path, "--scheduler")


def test_train_resumes_without_a_scheduler(tmp_path):
    pytest.importorskip("torch")
    resume("resume_train.py", "train-no-scheduler-1.safetensors", tmp_path)
