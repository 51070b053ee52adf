"""The checks on a cluster at rest. Each yields a line for each thing that is left over."""

import os
from contextlib import suppress
from pathlib import Path

import psutil


def leaked_processes(testbed):
    """Only the controller is left, and each node's agent with one fork server."""
    agents = {agent.pid for agent in testbed.agents()}
    with_server = set()
    for process in testbed.processes():
        with suppress(psutil.NoSuchProcess):
            command, parent = process.cmdline(), process.ppid()
            if "shoal.node.fork_server" in command and parent in agents - with_server:
                with_server.add(parent)
            elif process.pid not in {testbed.process.pid, *agents}:
                yield f"process {process.pid}, a child of {parent}: {' '.join(command)}"


def leaked_resources(testbed):
    """No CPU or GPU is held."""
    for node in testbed.client.nodes():
        if node.held.cpus or node.held.gpus or any(gpu.job for gpu in node.gpus):
            yield f"node {node.name} holds {node.held}"


def leaked_memory(testbed):
    """No shared memory is left: in /dev/shm, mapped, or behind a descriptor."""
    yield from (f"/dev/shm/{name}" for name in os.listdir("/dev/shm"))
    for process in testbed.processes():
        with suppress(OSError):
            folder = Path(f"/proc/{process.pid}")
            held = [(folder / "maps").read_text(), *map(os.readlink, (folder / "fd").iterdir())]
            if any("memfd:shoal" in each for each in held):
                yield f"process {process.pid} holds a segment"


def leaked_files(testbed):
    """No checkpoint or scratch directory outlasts its job."""
    for pattern in ("saves/*", "nodes/*/jobs/*/*.scratch"):
        yield from map(str, testbed.home.glob(pattern))


def leaked_descriptors(testbed, at_first):
    """No process has more files open than when the cluster was new."""
    for name, counts in testbed.open_files().items():
        if name in at_first and max(counts) > max(at_first[name]):
            yield f"{name} has {max(counts)} files open, and had {max(at_first[name])}"


def leaks(testbed, open_files):
    checks = (leaked_processes, leaked_resources, leaked_memory, leaked_files)
    found = [f"{check.__name__}: {line}" for check in checks for line in check(testbed)]
    return found + [f"leaked_descriptors: {x}" for x in leaked_descriptors(testbed, open_files)]


def tracebacks(testbed):
    logs = ["up-*", "shell-*.log", "slurm-*.out", f"{testbed.home.name}/nodes/*/agent.log"]
    for log in (path for pattern in logs for path in testbed.directory.glob(pattern)):
        if "Traceback" in (text := log.read_text(errors="replace")):
            yield f"tracebacks: {log.name}: {text[text.index('Traceback') :][:3000]}"
