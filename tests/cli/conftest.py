import sys
import textwrap

import pytest


@pytest.fixture
def script(tmp_path):
    """Turns Python source into a command. `slot`, `attempt` and `await_file` are given."""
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
