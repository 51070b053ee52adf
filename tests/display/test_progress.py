"""Tests of the progress bar of a script that is run with plain `python`, on a pseudo-terminal."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

from support.cli import clean_environment

SCRIPT = """
import time, shoal
def update(state, total):
    print("[/data]", end="", flush=True)
    print(state)
    time.sleep(0.3)
    return state + 1
shoal.iterate(0, partitions=1, load=int, map=max, update=update, iterations=3)
"""


def on_a_terminal(directory, stdout=None):
    """Run the script on a pseudo-terminal, and return all that was written to the terminal."""
    ours, theirs = pty.openpty()
    env = clean_environment(directory, {"TERM": "xterm"})
    arguments = [sys.executable, "-c", SCRIPT]
    code = subprocess.call(arguments, stdout=stdout or theirs, stderr=theirs, env=env, timeout=60)
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # a pseudo-terminal reports its end as EIO
        while piece := os.read(ours, 4096):
            shown += piece
    os.close(ours)
    assert code == 0, shown
    return shown.decode()


def test_redirected_output_stays_where_it_was_sent(tmp_path):
    with (tmp_path / "log").open("w") as log:
        shown = on_a_terminal(tmp_path, log)
    assert (tmp_path / "log").read_text() == "[/data]0\n[/data]1\n[/data]2\n"
    assert all(words in shown for words in ("iteration 2/3", "it/s", "1 worker"))


def test_the_bar_is_wiped_before_the_script_prints(tmp_path):
    assert "\r\x1b[2K[/data]2\r\n" in on_a_terminal(tmp_path)
