"""`should_stop()` and `requeue()` outside a job."""

import subprocess
import sys

import pytest
from support.cli import TIMEOUT, clean_environment

SCRIPTS = {
    "sigterm is the notice, and an earlier handler still runs": """
seen = []
signal.signal(signal.SIGTERM, lambda *_: seen.append(1))
assert not shoal.should_stop() and not shoal.should_stop()
signal.raise_signal(signal.SIGTERM)
assert shoal.should_stop() and shoal.should_stop() and seen == [1]
assert not {"numpy", "torch"} & sys.modules.keys()
shoal.requeue()
""",
    "a forked child still dies of sigterm": """
shoal.should_stop()
if os.fork() == 0:
    signal.raise_signal(signal.SIGTERM)
    os._exit(0)
assert os.wait()[1] == signal.SIGTERM and not shoal.should_stop()
shoal.requeue()
""",
    "another thread may call them": """
thread = threading.Thread(target=lambda: shoal.should_stop() or shoal.requeue())
thread.start()
thread.join()
""",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_outside_a_job(tmp_path, name):
    script = "import os, signal, sys, threading, shoal" + SCRIPTS[name]
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=clean_environment(tmp_path, None),
        capture_output=True,
        timeout=TIMEOUT,
    )
    assert (done.returncode, done.stderr) == (143, b"")
