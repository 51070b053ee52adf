"""`keep_checkpoints`: earlier checkpoints stay beside the newest."""

import errno
import os
import shutil

import numpy as np
import pytest

from shoal.errors import CheckpointError
from shoal.training.checkpoint.file_format import saved_iterations
from shoal.training.checkpoint.in_directory import DirectoryCheckpoints
from shoal.training.replica import Snapshot, StateSignature, StateVersion
from shoal.training.state.packing import BufferPool, flatten

NEWEST = "call-0.safetensors"


def opened(folder, keep):
    signature = StateSignature(4, 0, flatten(np.zeros(300), "")[0].descriptions)
    return DirectoryCheckpoints(folder, 0, signature, keep)


def save(folder, keep, *steps):
    checkpoints = opened(folder, keep)
    for step in steps:
        state = BufferPool().pack(*flatten(np.full(300, float(step)), ""))
        checkpoints.write(Snapshot(StateVersion(step, 0), state))


def contents(folder):
    return {file.name: saved_iterations(file) for file in folder.iterdir()}


@pytest.mark.parametrize(("keep", "kept"), [(1, []), (2, [10]), (3, [9, 10]), (9, [2, 9, 10])])
def test_the_latest_are_kept_across_runs(tmp_path, keep, kept):
    save(tmp_path, keep, 2, 9)
    save(tmp_path, keep, 10, 11, 11, 3)
    assert contents(tmp_path) == {NEWEST: 11} | {f"call-0.step-{s}.safetensors": s for s in kept}
    assert all(file.stat().st_nlink == 1 for file in tmp_path.iterdir())


def test_a_whole_checkpoint_is_in_place_after_every_rename_and_deletion(tmp_path, monkeypatch):
    save(tmp_path, 2, 1)
    reader, seen = opened(tmp_path, 2), []

    def watched(change):
        def call(*arguments, **options):
            change(*arguments, **options)
            seen.append(reader.read(0, None).version.rounds)

        return call

    for name in "replace", "rename", "unlink":
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    save(tmp_path, 2, 2, 3)
    assert seen == sorted(seen)
    assert set(seen) == {1, 2, 3}


@pytest.mark.parametrize("fate", ["damaged", "missing"])
def test_the_error_says_how_to_go_on_from_a_kept_one(tmp_path, fate):
    save(tmp_path, 3, 9, 10, 11)
    newest, kept = tmp_path / NEWEST, tmp_path / "call-0.step-10.safetensors"
    newest.write_bytes(newest.read_bytes()[:-1] + b"x")
    if fate == "missing":
        newest.unlink()
    with pytest.raises(CheckpointError, match=f"is {fate}.*step 10, rename {kept} to {NEWEST}"):
        opened(tmp_path, 3).read(0, None)
    kept.replace(newest)
    assert opened(tmp_path, 3).read(0, None).state.unpack(writable=False)[0] == 10


def test_a_copy_that_fails_does_not_hold_up_the_newest(tmp_path, monkeypatch, capsys):
    def fill_disk(_, target):
        target.write_bytes(b"part")
        raise OSError(errno.ENOSPC, "No space left on device")

    save(tmp_path, 2, 1, 2)
    monkeypatch.setattr(shutil, "copyfile", fill_disk)
    save(tmp_path, 2, 3, 4)
    assert contents(tmp_path) == {NEWEST: 4, "call-0.step-1.safetensors": 1}
    assert capsys.readouterr().err.count("could not keep a copy") == 1
