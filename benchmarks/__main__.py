"""`python -m benchmarks [NAME...]` runs each benchmark, in a process of its own."""

import subprocess
import sys

NAMES = ["collectives", "jobs", "scheduler", "cluster", "preemption", "torch_steps", "on_ray"]

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"no benchmark is named {min(unknown)!r}. There are: {', '.join(NAMES)}")
runs = [subprocess.run([sys.executable, "-m", f"benchmarks.{n}"]) for n in sys.argv[1:] or NAMES]
sys.exit(max(abs(run.returncode) for run in runs))
