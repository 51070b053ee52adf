"""The journal, in which the soak's workers say what they do, and their undisturbed digests."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from support.cli import clean_environment

from shoal.records.jobs import WorkerId

WITNESS = Path(__file__).with_name("workers") / "witness.sh"
COMPUTE = WITNESS.with_name("compute.py")
COMPUTATIONS = ("iterate", "run", "gang", "notice")


class Entry(NamedTuple):
    """One line of the journal."""

    what: str
    worker: WorkerId
    pid: int
    details: tuple[str, ...] = ()

    @classmethod
    def parse(cls, line):
        what, job, slot, attempt, pid, *details = line.split()
        return cls(what, WorkerId(job, int(slot), int(attempt)), int(pid), tuple(details))


class Journal:
    """The entries so far of the journal in `directory`."""

    def __init__(self, directory):
        self.entries = []
        self._path, self._offset = directory / "journal", 0
        self._path.touch()
        (directory / "claims").mkdir()

    def read(self):
        """Return the entries that are new since the last call."""
        with self._path.open() as file:
            file.seek(self._offset)
            *lines, _ = file.read().split("\n")
        self._offset += sum(len(line) + 1 for line in lines)
        self.entries += (new := [Entry.parse(line) for line in lines])
        return new


def undisturbed(computation):
    """Return the digest after each number of steps, under plain `python` and without faults."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, COMPUTE, computation]
        environment = clean_environment(directory)
        printed = subprocess.check_output(command, cwd=directory, env=environment, text=True)
    return dict(line.split() for line in printed.splitlines())
