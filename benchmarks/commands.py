"""Time the everyday commands against a real `shoal up`: `python -m benchmarks.commands`.

The peer is a Python that only imports what any such client needs. It runs before each command.
Both sides have their bytecode compiled, as after `pip install`, and a first round warms the caches.
"""

import argparse
import compileall
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import shoal
from benchmarks.controller import shoal_up
from benchmarks.support.figures import print_figure, print_ratio
from shoal.compat.slurm.install import install

TARGET = 3
PEER = [sys.executable, "-c", "import argparse, json, http.client"]
SHOAL = str(Path(sys.executable).with_name("shoal"))
CLIENT = "import shoal; shoal.Client().jobs()"
LISTED_JOBS = 20


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args(argv)
    compileall.compile_dir(Path(shoal.__file__).parent, quiet=1)
    with shoal_up() as cluster:
        client = cluster.client
        environment = os.environ | {"SHOAL_HOME": str(cluster.home)}
        environment.pop("SHOAL_ADDRESS", None)
        for _ in range(LISTED_JOBS):
            client.wait(ended := client.submit(["echo", "hello"]))
        running = client.submit(["sleep", "600"], cpus=0.1)
        # Each command, and a text that it must print.
        lines = {
            "submit true": "\n",
            "jobs": "succeeded",
            f"status {running}": "running",
            f"why {running}": "running",
            f"logs {ended}": "hello",
            f"signal {running} CONT": "",
            f"cancel {ended}": "",
            "queues": "open",
            "nodes": "up",
        }
        commands = {
            f"shoal {line.split()[0]}": ([SHOAL, *line.split()], text)
            for line, text in lines.items()
        }
        install(programs := cluster.home / "bin")
        script = cluster.home / "job.sh"
        script.write_text("#!/bin/sh\n#SBATCH --time=5 --output=/dev/null\ntrue\n")
        slurm_lines = {
            f"sbatch {script}": "Submitted",
            "squeue": running,
            f"sacct -j {ended}": "COMPLETED",
            f"scontrol show job {running}": "RUNNING",
            f"scancel {ended}": "",
            "sinfo": "PARTITION",
        }
        for line, text in slurm_lines.items():
            name, *words = line.split()
            commands[name] = [str(programs / name), *words], text
        commands["shoal.Client().jobs()"] = [sys.executable, "-c", CLIENT], ""
        pairs: dict[str, list[tuple[float, float]]] = {name: [] for name in commands}
        for _ in range(options.rounds + 1):
            for name, (command, text) in commands.items():
                peer = _seconds(PEER, "", environment)
                pairs[name].append((_seconds(command, text, environment), peer))
                while len(client.jobs(history=0)) > 1:
                    time.sleep(0.01)  # or the submitted job would slow the next peer
    peers = [1000 * peer for trials in pairs.values() for _, peer in trials[1:]]
    print_figure(f'python -c "{PEER[-1]}", ms', peers)
    for name, trials in pairs.items():
        print_ratio(f"  {name}, over that", *zip(*trials[1:], strict=True), below=TARGET)


def _seconds(command: list[str], expected: str, environment: dict[str, str]) -> float:
    start = time.perf_counter()
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    elapsed = time.perf_counter() - start
    if done.returncode or expected not in done.stdout:
        sys.exit(f"this did not print {expected!r}: {done}")
    return elapsed


if __name__ == "__main__":
    main(sys.argv[1:])
