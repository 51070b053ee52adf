"""Running `trainer.py`, alone or as a job, and reading what it did."""

import json
import subprocess
import sys
import tempfile
from functools import cache

from support import trainer
from support.cli import clean_environment

# Settings that change what is computed, and not merely how.
_MEANINGFUL = ("size", "calls", "done_at")
_MEANINGFUL_OPTIONS = ("partitions", "iterations", "seed")


def command(settings):
    return [sys.executable, trainer.__file__, json.dumps(settings)]


def run_alone(folder, settings):
    return subprocess.run(
        command(settings), cwd=folder, env=clean_environment(folder), capture_output=True, text=True
    )


def digests(folder):
    """Each call's digest, on which all workers must have agreed."""
    found = {}
    for result in trainer.read_journal(folder, "result"):
        assert found.setdefault(result["call"], result["digest"]) == result["digest"]
    return found


def undisturbed(settings):
    """The digests of the same computation under plain `python`."""
    options = settings.get("options", {})
    plain = {key: settings[key] for key in _MEANINGFUL if key in settings}
    plain["options"] = {key: options[key] for key in _MEANINGFUL_OPTIONS if key in options}
    return _undisturbed(json.dumps(plain, sort_keys=True))


@cache
def _undisturbed(settings):
    with tempfile.TemporaryDirectory() as folder:
        process = run_alone(folder, json.loads(settings))
        assert process.returncode == 0, process.stderr
        assert digests(folder)
        return digests(folder)


def fired(folder):
    return sorted(entry["number"] for entry in trainer.read_journal(folder, "fault"))


def leaders(folder, call=0):
    results = trainer.read_journal(folder, "result")
    return [r for r in results if r["leader"] and r["call"] == call]
