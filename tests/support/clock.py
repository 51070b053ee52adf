"""A wall clock that a test can step inside the processes that it starts, and nowhere else."""

import os
from pathlib import Path

_SITECUSTOMIZE = """\
import os
import time

_FILE = os.path.join(os.path.dirname(__file__), "offset")
_time, _time_ns = time.time, time.time_ns


def _offset():
    try:
        return float(os.readlink(_FILE))  # needs no descriptor, and is never half written
    except OSError:
        return 0.0


time.time = lambda: _time() + _offset()
time.time_ns = lambda: _time_ns() + int(_offset() * 1e9)
"""


class SteppedClock:
    """Offsets `time.time` in every Python process that is started with the variables in `env`.

    A step takes effect at once, also in processes that are already running.
    """

    def __init__(self, directory):
        self.offset = 0.0
        self._directory = Path(directory) / "stepped-clock"
        self._directory.mkdir()
        (self._directory / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        paths = [str(self._directory), os.environ.get("PYTHONPATH")]
        self.env = {"PYTHONPATH": os.pathsep.join(filter(None, paths))}

    def step(self, seconds):
        """Move the clock forward by `seconds`, or back if they are negative."""
        self.offset += seconds
        (self._directory / "next").symlink_to(repr(self.offset))
        (self._directory / "next").replace(self._directory / "offset")
