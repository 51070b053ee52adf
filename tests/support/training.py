"""Helpers that run the `trainer.py` script, alone or as a job, and read its journal."""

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


def run_alone(directory, settings):
    return subprocess.run(
        command(settings),
        cwd=directory,
        env=clean_environment(directory),
        capture_output=True,
        text=True,
    )


def digests(directory):
    """Return the digest of each call's result, asserting that all workers agree on it."""
    found = {}
    for result in trainer.read_journal(directory, "result"):
        assert found.setdefault(result["call"], result["digest"]) == result["digest"]
    return found


def undisturbed(settings):
    """Return the digests of the same computation under plain `python`, with no faults."""
    options = settings.get("options", {})
    plain = {key: settings[key] for key in _MEANINGFUL if key in settings}
    plain["options"] = {key: options[key] for key in _MEANINGFUL_OPTIONS if key in options}
    return _undisturbed(json.dumps(plain, sort_keys=True))


@cache
def _undisturbed(settings):
    with tempfile.TemporaryDirectory() as directory:
        process = run_alone(directory, json.loads(settings))
        assert process.returncode == 0, process.stderr
        assert digests(directory)
        return digests(directory)


def fired(directory):
    """Return the numbers of the faults that have been injected."""
    return sorted(entry["number"] for entry in trainer.read_journal(directory, "fault"))


def leaders(directory, call=0):
    results = trainer.read_journal(directory, "result")
    return [r for r in results if r["leader"] and r["call"] == call]
