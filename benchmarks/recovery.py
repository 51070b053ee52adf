"""Time the recovery from SIGKILL beside torchrun and Ray Train: `python -m benchmarks.recovery`.

All train `workers/recovery_model.py`, in turns, and must end with the same loss. One worker is
killed, the first and the last in alternation. The figure is the time from then to the next finished
step. shoal's jobs, one with `Run` and one with `train`, may go on with one worker fewer, which is
what a user would ask for.

Then, for shoal alone: the throughput that is kept when one of 4 workers is killed every 5.5 steps
of 0.5 s. Its steps are sleeps, since four busy workers would need four cores.
"""

import argparse
import hashlib
import itertools
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.support import loopback
from benchmarks.support.figures import print_figure, print_ratio

MODEL = ["-m", "benchmarks.workers.recovery_model"]
KILL_AFTER_STEPS = 30
TARGETS = {"Run": 0.02, "train": 0.02}  # over torchrun
STEP_SECONDS, STEPS_BETWEEN_KILLS, STEPS, PARTITIONS = 0.5, 5.5, 60, 16


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--workers", type=int, nargs="*", default=[2, 4])
    parser.add_argument("--no-throughput", action="store_true", help="only time the recovery")
    parser.add_argument("--sleeper", help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    if options.sleeper:
        _sleep_through_steps(Path(options.sleeper))
        return
    loopback.enter()
    for workers in options.workers:
        _compare(workers, options.turns)
    if options.no_throughput:
        return
    undisturbed, disturbed = (_run_sleepers(killing) for killing in (False, True))
    if undisturbed[1] != disturbed[1]:
        sys.exit("the kills changed the result")
    name = f"throughput kept under {disturbed[2]} kills, percent"
    print_figure(name, [100 * undisturbed[0] / disturbed[0]], above=85)


def _compare(workers: int, turns: int) -> None:
    python = sys.executable
    torchrun = [python, "-m", "torch.distributed.run", "--standalone", "--max-restarts=1"]
    torchrun += [f"--nproc-per-node={workers}", "--monitor-interval=0.01", "--local-addr=127.0.0.1"]
    shoal_run = [python, "-m", "shoal", "run", "-n", f"{workers - 1}:{workers}", "--"]
    sides = {
        "Run": lambda directory: [*shoal_run, python, *MODEL, "under_run", directory],
        "train": lambda directory: [*shoal_run, python, *MODEL, "under_train", directory],
        "torchrun": lambda directory: [*torchrun, *MODEL, "under_torchrun", directory],
        "Ray Train": lambda directory: [python, *MODEL, "under_ray_train", directory, str(workers)],
    }
    stalls: dict[str, list[float]] = {side: [] for side in sides}
    losses = []
    for victim in itertools.islice(itertools.cycle([0, workers - 1]), turns):
        for side, command in sides.items():
            stall, loss = _run_and_kill(command, victim)
            stalls[side].append(stall)
            losses.append(loss)
    if not all(math.isclose(loss, losses[0], rel_tol=1e-3) for loss in losses):
        sys.exit(f"the sides ended with different losses: {losses}")
    for side, trials in stalls.items():
        print_figure(f"SIGKILL to the next step, {workers} workers, s: {side}", trials)
    for ours, target in TARGETS.items():
        for peer, below in ("torchrun", target), ("Ray Train", None):
            name = f"SIGKILL to the next step, {workers} workers: {ours} / {peer}"
            print_ratio(name, stalls[ours], stalls[peer], below=below)


def _run_and_kill(command: Callable[[str], list[str]], victim: int) -> tuple[float, float]:
    """Run a job and kill one worker. Return the seconds to the next step, and the final loss."""
    settings = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    settings |= {"OMP_NUM_THREADS": "1", "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1"}
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile("w+") as log:
        run = subprocess.Popen(
            command(directory), env=os.environ | settings, stdout=log, stderr=log
        )
        while len(_steps(Path(directory))) < KILL_AFTER_STEPS and run.poll() is None:
            time.sleep(0.005)
        if run.poll() is None:
            os.kill(int(Path(directory, f"pid-{victim}").read_text()), signal.SIGKILL)
        killed_at = time.time()
        if run.wait():
            log.seek(0)
            sys.exit(f"{command(directory)} failed:\n{log.read()[-3000:]}")
        steps = _steps(Path(directory))
        # A step that was all but done may still end after the kill, and proves no recovery.
        last = max(step for step, end in steps if end <= killed_at)
        ends = [end for step, end in steps if step > last][:2]
        was_in_flight = ends[1] - ends[0] > ends[0] - killed_at
        return ends[was_in_flight] - killed_at, float(Path(directory, "result").read_text())


def _steps(directory: Path) -> list[tuple[int, float]]:
    path = directory / "steps"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [(int(step), float(end)) for step, end in map(str.split, lines)]


def _run_sleepers(killing: bool) -> tuple[float, str, int]:
    """Run a job whose steps only sleep, killing workers at intervals if `killing`.

    Returns the seconds from the first step to the last, the result's digest, and the kill count.
    """
    with tempfile.TemporaryDirectory() as name:
        directory, kills = Path(name), 0
        launcher = [sys.executable, "-m", "shoal", "run", "-n", "3:4", "--max-restarts", "100"]
        worker = [sys.executable, "-m", "benchmarks.recovery", "--sleeper", name]
        run = subprocess.Popen([*launcher, "--", *worker], stderr=subprocess.DEVNULL)
        while not _steps(directory) and run.poll() is None:
            time.sleep(0.005)
        start = time.time()
        while killing and run.poll() is None:
            time.sleep(
                max(0, start + (kills + 1) * STEPS_BETWEEN_KILLS * STEP_SECONDS - time.time())
            )
            if _steps(directory)[-1][0] == STEPS:
                break
            os.kill(int((directory / f"pid-{kills % 4}").read_text()), signal.SIGKILL)
            kills += 1
        if run.wait():
            sys.exit("the job failed")
        steps = _steps(directory)
        return steps[-1][1] - steps[0][1], (directory / "result").read_text(), kills


def _sleep_through_steps(directory: Path) -> None:
    import numpy as np

    import shoal

    def work(state, partition):
        time.sleep(STEP_SECONDS * 4 / PARTITIONS)
        return np.cos(state + partition)

    def update(state, total):
        with (directory / "steps").open("a") as steps:
            steps.write(f"{shoal.current().iteration} {time.time()}\n")
        return state + total

    (directory / f"pid-{os.environ['SHOAL_WORKER']}").write_text(str(os.getpid()))
    options = {"partitions": PARTITIONS, "iterations": STEPS + 1}
    result = shoal.iterate(np.zeros(100_000), load=int, map=work, update=update, **options)
    if result.is_leader:
        (directory / "result").write_text(hashlib.sha256(result.state).hexdigest())


if __name__ == "__main__":
    main(sys.argv[1:])
