"""`checkpoint=`: resuming across processes and jobs, and refusing what does not fit."""

import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from support.cli import clean_environment, shoal_run, shoal_running, wait_until
from support.trainer import read_journal
from support.training import command, digests, fired, run_alone, undisturbed

from shoal.collective.dtypes import NAMES, dtype_named
from shoal.errors import CheckpointError
from shoal.training.checkpoint.file_format import saved_iterations
from shoal.training.checkpoint.in_directory import DirectoryCheckpoints
from shoal.training.replica import Snapshot, StateSignature, StateVersion
from shoal.training.state.packing import BufferPool, flatten


def saving(**options):
    return {"options": {"checkpoint": "saves", **options}}


def updates(directory):
    return [entry["iteration"] for entry in read_journal(directory, "update")]


def test_a_job_continues_what_plain_python_began_and_the_other_way_round(tmp_path):
    interrupted = saving() | {"faults": [{"at": "update", "iteration": 4, "do": "raise"}]}
    assert run_alone(tmp_path, interrupted).returncode == 1
    assert fired(tmp_path) == [0]
    assert shoal_run("-n", "2:2", *command(saving(iterations=9)), cwd=tmp_path).code == 0
    assert updates(tmp_path) == [*range(5), *range(4, 9)]
    (tmp_path / "journal").unlink()
    assert run_alone(tmp_path, saving()).returncode == 0
    assert updates(tmp_path) == [9, 10, 11]
    assert digests(tmp_path) == undisturbed({})


def test_calls_that_are_done_are_not_run_again(tmp_path):
    settings = saving(iterations=None) | {"calls": 2, "done_at": 3}
    for _ in range(2):
        assert run_alone(tmp_path, settings).returncode == 0
    assert updates(tmp_path) == [0, 1, 2] * 2
    assert digests(tmp_path) == undisturbed(settings)


def snapshot_of(state, rounds=3):
    return Snapshot(StateVersion(rounds, 0), BufferPool().pack(*flatten(state, "the state")))


def checkpoints_in(path, state, call=0, partitions=4, seed=0):
    return DirectoryCheckpoints(
        path, call, StateSignature(partitions, seed, flatten(state, "")[0].descriptions)
    )


STATE = {"w": np.arange(300.0), "step": 2}


def test_every_type_survives_and_other_tools_can_read_the_file(tmp_path):
    state = {name: np.arange(5).astype(dtype_named(name)) for name in sorted(NAMES)}
    state["rest"] = [np.array(1.5, ml_dtypes.bfloat16), np.zeros((0, 3)), 7, "größe", None]
    written = snapshot_of(state)
    checkpoints_in(tmp_path, state).write(written)
    read = checkpoints_in(tmp_path, state).read(0, None)
    assert read.version == written.version
    assert repr(read.state.unpack(writable=False)) == repr(state)
    tensors = safetensors.numpy.load_file(tmp_path / "call-0.safetensors")
    assert tensors["state['float32']"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("change", "iterations", "words"),
    [
        ({"partitions": 5}, None, "made with partitions=4, but this call has partitions=5"),
        ({"seed": 1}, None, "made with seed=0, but this call has seed=1"),
        (
            {"state": STATE | {"w": np.zeros(2)}},
            None,
            r"\(300,\) as its initial state\['w'\].*\(2,\)",
        ),
        ({}, 2, "already has 3 iterations"),
    ],
)
def test_a_checkpoint_that_does_not_match_is_refused(tmp_path, change, iterations, words):
    checkpoints_in(tmp_path, STATE).write(snapshot_of(STATE))
    with pytest.raises(CheckpointError, match=words):
        checkpoints_in(tmp_path, **{"state": STATE} | change).read(0, iterations)


@pytest.mark.parametrize("name", ["call-0.safetensors", "call-1.safetensors"])
def test_another_calls_checkpoint_is_refused(tmp_path, name):
    checkpoints_in(tmp_path / "old", STATE).write(snapshot_of(STATE))
    directory = checkpoints_in(tmp_path / "new", STATE, call=1)
    (tmp_path / "old/call-0.safetensors").rename(tmp_path / "new" / name)
    with pytest.raises(CheckpointError, match=r"call .*number 1"):
        directory.read(0, None)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-9], "damaged"),
        (lambda data: b"", "damaged"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "checksum"),
        (lambda data: data.replace(b'rounds\\":3', b'rounds\\":4'), "checksum"),
        (lambda data: data.replace(b'_format":"1"', b'_format":"9"'), "format 9.*Upgrade"),
    ],
)
def test_a_damaged_or_newer_checkpoint_is_refused_and_left_alone(tmp_path, damage, words):
    directory = checkpoints_in(tmp_path, STATE)
    directory.write(snapshot_of(STATE))
    path = tmp_path / "call-0.safetensors"
    path.write_bytes(damaged := damage(path.read_bytes()))
    with pytest.raises(CheckpointError, match=words):
        directory.read(0, None)
    assert path.read_bytes() == damaged


def test_a_straggler_cannot_put_an_older_iteration_back(tmp_path):
    directory = checkpoints_in(tmp_path, STATE)
    directory.write(snapshot_of(STATE, rounds=9))
    directory.write(snapshot_of(STATE, rounds=4))
    assert directory.read(0, None).version.rounds == 9


def test_writers_that_race_all_succeed_and_never_go_back(tmp_path):
    def write_all(first):
        directory = checkpoints_in(tmp_path, STATE)
        for rounds in range(first, 31, first):
            directory.write(snapshot_of(STATE, rounds))
            assert directory.read(0, None).version.rounds >= rounds

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write_all, (1, 1, 1, 2, 3, 5)))
    assert [path.name for path in tmp_path.iterdir()] == ["call-0.safetensors"]


def test_a_directory_that_cannot_be_made_is_refused_before_any_work(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match="cannot keep checkpoints"):
        checkpoints_in(tmp_path / "file", STATE)


def test_a_call_of_no_iterations_does_not_spoil_the_directory_for_the_next_run(tmp_path):
    script = """
        import shoal
        for rounds in (0, 3):
            print(shoal.iterate(0, partitions=1, load=print, map=lambda s, d: 1, iterations=rounds,
                                update=lambda s, t: s + t, checkpoint="saves").state)
    """
    arguments = [sys.executable, "-c", dedent(script)]
    outputs = [subprocess.check_output(arguments, cwd=tmp_path).split() for _ in range(2)]
    assert outputs == [[b"0", b"0", b"3"], [b"0", b"3"]]


@pytest.mark.parametrize("flags", [("-n", "1:1"), ("--mode", "independent")], ids=["job", "alone"])
def test_a_full_disk_keeps_the_earlier_checkpoint_and_fails_the_run_for_lack_of_the_last(
    tmp_path, flags
):
    script = """
        import os, time, shoal
        from shoal.training.checkpoint import file_format
        write, failures = file_format.write_tensors, []
        def write_once(file, *arguments):
            if os.path.exists("saves/call-0.safetensors"):
                file.write(b"half")
                failures.append(file)
                raise OSError(28, "No space left on device")
            write(file, *arguments)
        file_format.write_tensors = write_once
        def update(state, total):
            while state == 1 and not os.path.exists("saves/call-0.safetensors"):
                time.sleep(0.01)
            while state == 2 and len(failures) < 3:
                time.sleep(0.01)
            return state + 1
        print(shoal.iterate(0, partitions=1, load=int, map=max, update=update, iterations=3,
                            checkpoint="saves", checkpoint_every=0).state)
    """
    run = shoal_run(
        *flags, "--max-restarts", 0, "--", sys.executable, "-c", dedent(script), cwd=tmp_path
    )
    assert (run.code, run.stdout) == (1, ""), run
    assert len(re.findall("^shoal: could not save iteration 2", run.stderr, re.MULTILINE)) == 1
    assert re.search("could not save iteration 3: .*No space.*will not resume from it", run.stderr)
    assert saved_iterations(tmp_path / "saves/call-0.safetensors") == 1
    assert not list(tmp_path.glob("saves/*draft*"))


PAUSED = saving() | {"faults": [{"at": "update", "iteration": 5, "do": "pause"}]}


@pytest.mark.parametrize("workers", ["2:2", "2"], ids=["elastic", "gang"])
def test_ctrl_c_on_a_job_saves_the_last_finished_iteration(tmp_path, workers):
    with shoal_running("-n", workers, "--", *command(PAUSED), cwd=tmp_path) as run:
        wait_until(lambda: fired(tmp_path))
        run.press_ctrl_c()
        assert run.wait().code == 130, run
    assert saved_iterations(tmp_path / "saves/call-0.safetensors") == 5
    assert run_alone(tmp_path, saving()).returncode == 0
    assert digests(tmp_path) == undisturbed({})


def test_sigterm_under_plain_python_saves_and_still_kills(tmp_path):
    with subprocess.Popen(command(PAUSED), cwd=tmp_path, env=clean_environment(tmp_path)) as alone:
        wait_until(lambda: fired(tmp_path))
        alone.terminate()
    assert alone.returncode == -signal.SIGTERM
    assert saved_iterations(tmp_path / "saves/call-0.safetensors") == 5


def test_an_exception_in_a_job_saves_the_last_finished_iteration(tmp_path):
    settings = saving() | {"faults": [{"at": "update", "iteration": 4, "do": "raise"}]}
    assert shoal_run("-n", "1:1", *command(settings), cwd=tmp_path).code == 1
    assert saved_iterations(tmp_path / "saves/call-0.safetensors") == 4


def test_independent_workers_share_a_finished_checkpoint_but_not_one_that_they_write(tmp_path):
    def sweep(iterations):
        arguments = command(saving(iterations=iterations))
        return shoal_run("-n", 2, "--mode", "independent", *arguments, cwd=tmp_path)

    refused = sweep(3)
    assert refused.code == 1
    assert "of this independent job both save to" in refused.stderr
    assert run_alone(tmp_path, saving(iterations=4)).returncode == 0
    assert sweep(4).code == 0
