"""Checkpoints on file systems that fail or lack things, and beside dead or frozen writers."""

import os
import signal
import subprocess

import psutil
import pytest
from support.cli import TIMEOUT, clean_environment, shoal_run, wait_until
from support.counting import output_of, run_script, script

from shoal.training.checkpoint.file_format import saved_iterations

FILE = "saves/call-0.safetensors"
# Sends this process a signal just before it renames a file over the checkpoint.
SIGNAL_AT_RENAME = """
    def hook(event, arguments):
        if event == "os.rename" and str(arguments[1]).endswith(".safetensors") and signals:
            os.kill(os.getpid(), signals.pop())
    sys.addaudithook(hook)
"""


def test_a_directory_needs_no_locks_fsync_links_or_chmod(tmp_path):
    bare = """
        import fcntl
        fcntl.lockf = fcntl.flock = failing(errno.ENOLCK)
        os.fsync = failing(errno.EINVAL)
        os.link = os.chmod = os.fchmod = failing(errno.EPERM)
        print(count(iterations=int(sys.argv[1])), updates)
    """
    for flags, total, expected in [("--mode independent", 2, "[0, 1]"), ("-n 1:1", 3, "[2]")]:
        run = shoal_run(*flags.split(), "--", *script(bare), total, cwd=tmp_path)
        assert (run.code, run.stdout) == (0, f"{total} {expected}\n"), run
        assert "could not" not in run.stderr


def test_a_directory_that_cannot_replace_a_file_is_refused_before_the_first_iteration(tmp_path):
    no_replacing = """
        def hook(event, arguments):
            if event == "os.rename" and os.path.exists(arguments[1]):
                failing(errno.EEXIST)()
        sys.addaudithook(hook)
        count(on_update=print)
    """
    done = run_script(tmp_path, no_replacing)
    assert (done.returncode, done.stdout, os.listdir(tmp_path / "saves")) == (1, "", [])
    assert "rename a file over another" in done.stderr


def test_a_stale_handle_is_tried_again(tmp_path):
    output_of(tmp_path, "count()")
    stale = """
        waiting = {"open", "os.rename"}
        def hook(event, arguments):
            if event in waiting and str(arguments[event != "open"]).endswith(".safetensors"):
                waiting.remove(event)
                failing(errno.ESTALE)()
        sys.addaudithook(hook)
        print(count(iterations=6), updates, waiting)
    """
    assert output_of(tmp_path, stale) == "6 [5] set()\n"
    assert saved_iterations(tmp_path / FILE) == 6


def test_a_checkpoint_follows_the_umask(tmp_path):
    output_of(tmp_path, "os.umask(0o002); count()")
    assert (tmp_path / FILE).stat().st_mode & 0o777 == 0o664


def test_the_next_writer_removes_what_a_killed_one_left(tmp_path):
    killed_while_writing = """
        import resource
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    """
    call = "count(np.zeros(1 << 18))"
    assert run_script(tmp_path, killed_while_writing, call).returncode == -signal.SIGXFSZ
    assert os.listdir(tmp_path / "saves")
    output_of(tmp_path, call)
    assert os.listdir(tmp_path / "saves") == ["call-0.safetensors"]


def test_a_frozen_writer_neither_blocks_the_next_nor_undoes_its_work(tmp_path):
    command = script("signals = [signal.SIGSTOP]", SIGNAL_AT_RENAME, "count(iterations=3)")
    with subprocess.Popen(command, cwd=tmp_path, env=clean_environment(tmp_path)) as frozen:
        try:
            wait_until(lambda: psutil.Process(frozen.pid).status() == psutil.STATUS_STOPPED)
            output_of(tmp_path, "count(iterations=9)")
        finally:
            frozen.send_signal(signal.SIGCONT)
        assert frozen.wait(TIMEOUT) == 1  # its own result is not saved
    assert output_of(tmp_path, "print(count(iterations=9), updates)") == "9 []\n"


def test_a_header_too_large_for_the_safetensors_library_is_saved_and_read(tmp_path):
    many_names = """
        state = {f"{n:040000}": np.full(1, n) for n in range(900)}
        def update(state, total):
            print("update")
            return state
        functions = {"load": int, "map": lambda *_: 0, "update": update}
        result = shoal.iterate(state, partitions=1, iterations=1, checkpoint="saves", **functions)
        print(sum(result.state.values()))
    """
    assert output_of(tmp_path, many_names) == "update\n[404550]\n"
    assert output_of(tmp_path, many_names) == "[404550]\n"
    assert (tmp_path / FILE).stat().st_size > 100e6
    (tmp_path / FILE).unlink()


ENDINGS = {
    "the end": "pass",
    "exit 0": "stop_at[3] = SystemExit(0)",
    "a caught Ctrl-C": "stop_at[3] = KeyboardInterrupt",
    "SIGTERM": "signal_at = 3",
    "a handled SIGTERM": "signal_at = 3; signal.signal(signal.SIGTERM, lambda *_: sys.exit())",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_run_that_could_not_write_its_last_checkpoint_does_not_exit_0(tmp_path, ending):
    unwritable = """
        def on_update():
            os.fsync = failing(errno.EIO)
            if shoal.current().iteration == signal_at:
                signal.raise_signal(signal.SIGTERM)
        try:
            count(on_update=on_update)
        except KeyboardInterrupt:
            pass
    """
    done = run_script(tmp_path, "signal_at = None", ENDINGS[ending], unwritable)
    assert done.returncode != 0
    assert done.stderr.count("could not save iteration") == 1


@pytest.mark.parametrize("ending", ["the end", "exit 0"])
def test_a_job_that_could_not_write_its_last_checkpoint_fails_though_it_is_caught(tmp_path, ending):
    unwritable = """
        try:
            count(on_update=lambda: setattr(os, "fsync", failing(errno.EIO)))
        except shoal.errors.CheckpointError:
            pass
    """
    run = shoal_run("-n", "1:1", "--", *script(ENDINGS[ending], unwritable), cwd=tmp_path)
    assert run.code == 1, run
    assert "could not save iteration" in run.stderr


@pytest.mark.parametrize(("in_job", "first", "code"), [(False, 0, 0), (False, 9, 1), (True, 9, 1)])
def test_a_run_fails_if_another_left_a_different_result_in_its_place(tmp_path, in_job, first, code):
    output_of(tmp_path, f"count({first}, checkpoint='other')")
    overtaken = f"""
        import shutil
        count(on_update=lambda: shutil.copy("other/call-0.safetensors", {FILE!r}))
    """
    if in_job:
        run = shoal_run("-n", "1:1", "--", *script(overtaken), cwd=tmp_path)
        assert run.code == code, run
    else:
        run = run_script(tmp_path, overtaken)
        assert run.returncode == code, run
    assert ("another run has put its own state" in run.stderr) == bool(code)
