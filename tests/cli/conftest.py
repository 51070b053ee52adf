"""Fixtures for the tests of the `shoal` command."""

import sys
import textwrap

import pytest


@pytest.fixture
def script(tmp_path):
    """Return a function that turns Python source into the command of a job.

    The source can use `slot`, `attempt`, `touch(name)` and `await_file(name)`.
    """
    prelude = """
        import json, os, signal, sys, time
        slot, attempt = int(os.environ["SHOAL_WORKER"]), int(os.environ["SHOAL_RESTARTS"])
        def touch(name):
            open(name, "w").close()
        def await_file(name):
            while not os.path.exists(name):
                time.sleep(0.01)
    """

    def command(source):
        path = tmp_path / "worker.py"
        path.write_text(textwrap.dedent(prelude) + textwrap.dedent(source))
        return "--", sys.executable, path

    return command
