"""How `shoal run` shows its workers' output and the progress bar, in pipes and on a terminal."""

import os
import re
import subprocess

import pytest
from support.cli import shoal_run, shoal_running, wait_until
from support.terminal import terminal


def test_one_workers_streams_pass_unchanged_and_apart(tmp_path):
    line = "echo a; echo b >&2; printf c; printf d > /dev/stderr"
    run = shoal_run("--", "sh", "-c", line, cwd=tmp_path)
    assert (run.code, run.stdout, run.stderr) == (0, "a\nc", "b\nd")


def test_several_workers_lines_are_prefixed_whole_and_in_order(tmp_path, script):
    worker = script("""
        for number in range(2000):
            for piece in (b"%d " % slot, b"%d\\n" % number):
                os.write(1 + number % 2, piece)
        os.write(1, b"unfinished")
    """)
    run = shoal_run("-n", 3, *worker, cwd=tmp_path)
    for slot in range(3):
        out, err = (re.findall(rf"(?m)^\[{slot}\] (.*)", text) for text in (run.stdout, run.stderr))
        assert out == [*(f"{slot} {number}" for number in range(0, 2000, 2)), "unfinished"]
        assert err == [f"{slot} {number}" for number in range(1, 2000, 2)]


@pytest.mark.parametrize("workers", [1, 2])
def test_f6_output_is_live_and_exact_even_if_it_is_not_utf8(tmp_path, script, workers):
    worker = script("""
        if slot == 0:
            os.write(1, b"first\\n\\x80\\xff\\x00\\xe2\\x82")
            await_file("go")
            os.write(1, b"\\xac\\nlast\\n")
            sys.exit(1)
    """)
    with shoal_running("-n", workers, *worker, cwd=tmp_path) as run:
        wait_until(lambda: "first" in run.stdout)
        (tmp_path / "go").touch()
        run.wait()
    prefix = b"[0] " if workers > 1 else b""
    lines = [b"first\n", b"\x80\xff\x00\xe2\x82\xac\n", b"last\n"]
    assert run.stdout_bytes == b"".join(prefix + line for line in lines)
    assert run.stderr.endswith("    first\n    \ufffd\ufffd\\x00€\n    last\n")


def test_large_output_is_complete_when_the_command_returns(tmp_path):
    run = shoal_run("--", "seq", 1_000_000, cwd=tmp_path)
    assert run.stdout_bytes == subprocess.check_output(["seq", "1000000"])


def test_a_reader_that_leaves_ends_the_job_quietly(tmp_path):
    line = "while echo more; do sleep 0.01; done"
    with shoal_running("--", "sh", "-c", line, cwd=tmp_path, stdout=subprocess.PIPE) as run:
        assert run.process.stdout.readline() == b"more\n"
        run.process.stdout.close()
        assert (run.wait().code, run.stderr) == (141, "")


def test_a_closed_stdout_does_no_harm(tmp_path):
    with shoal_running("--", "echo", "hi", cwd=tmp_path, preexec_fn=lambda: os.close(1)) as run:
        assert (run.wait().code, run.stderr) == (0, "")


def test_a_terminal_shows_iterations_rate_and_workers(tmp_path, script):
    worker = script("""
        import shoal
        def update(state, total):
            time.sleep(0.01)
            return shoal.Done(state) if os.path.exists("go") else state
        shoal.iterate(0, partitions=2, load=int, map=max, update=update, iterations=99999)
    """)
    bar = re.compile(rb"iteration [1-9]\d*/99999 [^\r]* [1-9][\d.,]* it/s[^\r]*2 workers")
    with (
        terminal() as (tty, shown),
        shoal_running("-n", "2:2", *worker, cwd=tmp_path, env={"TERM": "xterm"}, stderr=tty) as run,
    ):
        wait_until(lambda: bar.search(bytes(shown)) or run.code is not None)
        (tmp_path / "go").touch()
        assert run.wait().code == 0, shown.decode()
    assert bar.search(shown)
    assert shown.endswith(b"\r\x1b[2K"), "the bar was left on the screen"
    assert run.stdout == ""
