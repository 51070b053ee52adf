"""`make gpu-check`: all tests and benchmarks that need a GPU, and one report of them.

It uses the Python that runs it, with whatever torch that has, and needs no network.
"""

import argparse
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import suppress
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
NEEDED = [*PROJECT["dependencies"], *EXTRAS["torch"], "pytest", "pytest-timeout", "pytest-xdist"]
NEEDED += [*EXTRAS["federated"]]
FOR_TRAINER = [line for line in EXTRAS["transformers"] if not line.startswith("shoal")]

# The slowest come first, so that they end in time. Of these, the tests whose names speak of a GPU.
TESTS = [
    "tests/torch/loop/test_devices.py",
    "tests/torch/trainer/test_gpu.py",
    "tests/torch/backend/test_backend.py",
    "tests/torch/trainer/test_alone.py",
    "tests/torch/loop/test_planes.py",
    "tests/device",
    "tests/node/test_gpu_names.py",
]
TRAINER_TESTS = "tests/transformers/test_gpu_trainer.py"
ON_A_GPU = "cuda or ((gpu or device) and not ([cpu or cpu] or pretend))"
REHEARSED = "cpu and (test_devices or test_planes or test_gpu_trainer)"
MAY_SKIP = "three GPUs|CuPy"
# Together they stay under 8 minutes, whatever hangs.
TEST_SECONDS, BENCHMARK_SECONDS = 320, 65

DESCRIBE = """
import platform, torch
print(f"Python {platform.python_version()}, torch {torch.__version__}, CUDA {torch.version.cuda}")
for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
    print(f"GPU {index}: {torch.cuda.get_device_name(index)}, NCCL {torch.cuda.nccl.version()}")
"""


def missing(requirements, site):
    """Return the requirements of which no release is installed."""
    found = metadata.distributions(path=[*site, *sys.path])
    names = {canonical(each.name or "") for each in found}
    return [line for line in requirements if canonical(line) not in names]


def canonical(requirement):
    return re.match(r"[\w.-]*", requirement)[0].lower().replace("_", "-")


def install(wheels, prefix):
    """Install what is missing under `prefix`, and return the folders to import it from."""
    for group in (NEEDED, FOR_TRAINER) if wheels else ():
        if lacking := missing(group, []):
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index"]
            pip += ["--find-links", wheels, "--prefix", prefix, "--no-warn-script-location"]
            subprocess.run([*pip, *lacking], check=False)
    return [str(path) for path in Path(prefix).glob("**/python3*/*-packages")]


def run(arguments, seconds, environment):
    """Run Python for at most `seconds`. Return a verdict, and what it printed."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, env=environment, process_group=0, **streams
        )
        try:
            verdict = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
        finally:
            stop(process)
        output.seek(0)
        return verdict, output.read().strip()


def stop(process):
    """Interrupt a process group, so that pytest sums up and jobs end, and then kill it."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGINT)
        process.wait(5)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def parts(has_trainer, is_rehearsal):
    """Yield the name, the arguments and the time limit of each part of the check."""
    runners = str(max(1, min(6, len(os.sched_getaffinity(0)) // 2)))
    tests = ["-m", "pytest", "-v", "--tb=short", "-n", runners, "--maxschedchunk=1"]
    tests += ["-k", REHEARSED if is_rehearsal else ON_A_GPU, *[TRAINER_TESTS] * has_trainer, *TESTS]
    yield "tests", tests, TEST_SECONDS
    small = ["--device", "cpu", "--width", "128", "--layers", "2"] * is_rehearsal
    yield "training steps", ["-m", "benchmarks.gpu_steps", *small], BENCHMARK_SECONDS
    if not is_rehearsal:
        yield "collectives", ["-m", "benchmarks.device", "--trials", "5"], BENCHMARK_SECONDS


def check(options, site):
    path = [str(ROOT / "src"), *site, *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path), "HF_HUB_OFFLINE": "1"}
    environment["SHOAL_TESTS_MAY_SKIP"] = MAY_SKIP
    verdict, machine = run(["-c", DESCRIBE], 120, environment)
    if verdict != "passed" or not ("GPU 0" in machine or options.rehearse):
        sys.exit(f"gpu-check: torch finds no GPU, so nothing was run.\n{machine}")
    if lacking := missing(NEEDED, site):
        sys.exit(f"gpu-check needs {shlex.join(lacking)}. Install them, or give WHEELS=FOLDER.")
    lacking = missing(FOR_TRAINER, site)
    title = "# A rehearsal of the GPU check, on the CPU" if options.rehearse else "# GPU check"
    summary = [title, "", fenced(machine), "", "| part | result | seconds |", "|---|---|---|"]
    summary += [f"| Trainer | NOT RUN, for lack of {', '.join(lacking)} | |"] * bool(lacking)
    details, is_good = [], not lacking
    options.report.parent.mkdir(parents=True, exist_ok=True)
    for name, arguments, seconds in parts(not lacking, options.rehearse):
        started = time.monotonic()
        verdict, output = run(arguments, seconds, environment)
        is_good &= verdict == "passed"
        summary.append(f"| {name} | {verdict} | {time.monotonic() - started:.0f} |")
        details += ["", f"## {name}", "", fenced(f"$ python {shlex.join(arguments)}\n{output}")]
        options.report.write_text("\n".join([*summary, *details, ""]))
        print(f"{name}: {verdict}", *output.splitlines()[-12:], sep="\n    ", flush=True)
    print(*summary[4:], f"The report is in {options.report}.", sep="\n")
    return is_good


def fenced(text):
    return f"````\n{text}\n````"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", help="a folder from which to install what is missing")
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-check.md")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU what can be")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as prefix:
        sys.exit(0 if check(options, install(options.wheels, prefix)) else 1)


if __name__ == "__main__":
    main()
