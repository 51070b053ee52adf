"""`python -m benchmarks [NAME...]` runs each benchmark, and writes a table and a plot of them."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.support import figures, report

NAMES = [
    *("collectives", "between_hosts", "rounds", "growth", "recovery", "torch_steps", "federated"),
    *("jobs", "scheduler", "simulate", "cluster", "preemption", "on_ray", "queue_peers", "device"),
    *("trainer_steps", "gpu_steps", "commands", "arrays", "training_between_hosts", "terminal"),
    *("chains", "squeue", "measuring", "starts", "dashboard", "metrics"),
]
DIRECTORY = Path(__file__).parents[1] / "build" / "bench"

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"no benchmark is named {min(unknown)!r}. There are: {', '.join(NAMES)}")
DIRECTORY.mkdir(parents=True, exist_ok=True)
failed = []
for name in sys.argv[1:] or NAMES:
    print(f"\n== {name}", flush=True)
    record = DIRECTORY / f"{name}.jsonl"
    record.write_text("")
    command = [sys.executable, "-m", f"benchmarks.{name}"]
    if subprocess.call(command, env=os.environ | {figures.RECORD: str(record)}):
        failed.append(name)
report.write(DIRECTORY, NAMES)
sys.exit(f"these did not run to their end: {', '.join(failed)}" if failed else 0)
