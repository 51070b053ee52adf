"""Train classifier.py on 4 workers, SIGKILL one half way, and compare with an undisturbed process.

A step takes milliseconds, so the victim waits in a forward pass until this script has killed it.
The stall runs from just before the SIGKILL until the last survivor has applied that step, for
which the survivors have also run the victim's batches.
"""

import argparse
import json
import os
import re
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

SCRIPT = Path(__file__).with_name("classifier.py")
WORKERS = 4
FATAL_STEP = 57
TIMEOUT = 300


@dataclass
class Outcome:
    """The result of a run with a kill: the values that it printed, and its stall in seconds."""

    printed: dict[str, str]
    stall: float


def work(directory: Path, victim: int) -> None:
    """Run the script as one worker, with hooks that pause the victim and time the survivors."""
    from torch.nn.modules.module import register_module_forward_pre_hook
    from torch.optim.optimizer import register_optimizer_step_post_hook

    import shoal.torch

    def run_together(*arguments, run=shoal.torch.Run, **options):
        # On a busy machine the rest would start without a slow victim, or take its batches.
        (directory / f"ready-{slot}").touch()
        while len(list(directory.glob("ready-*"))) < WORKERS:
            time.sleep(0.01)
        return run(*arguments, rebalance=False, **options)

    def wait_for_kill(module, _):
        if module.training and shoal.current().iteration == FATAL_STEP:
            (directory / f"victim-{os.getpid()}").touch()
            time.sleep(TIMEOUT)

    def record_time(*_):
        if shoal.current().iteration == FATAL_STEP:
            (directory / f"survivor-{slot}").write_text(str(time.monotonic()))

    slot, is_replacement = int(os.environ["SHOAL_WORKER"]), os.environ["SHOAL_RESTARTS"] != "0"
    if slot != victim:
        register_optimizer_step_post_hook(record_time)
    elif not is_replacement:
        register_module_forward_pre_hook(wait_for_kill)
    shoal.torch.Run, sys.argv = run_together, [str(SCRIPT)]
    runpy.run_path(str(SCRIPT), run_name="__main__")


def train_and_kill(victim: int = 0) -> Outcome:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        # A private SHOAL_HOME and no address keep the workers local, so that one can be killed.
        environment = os.environ | {"SHOAL_HOME": name}
        environment.pop("SHOAL_ADDRESS", None)
        run = [sys.executable, "-m", "shoal", "run", "-n", f"2:{WORKERS}"]
        run += ["--events", directory / "events", "--time-limit", str(TIMEOUT)]
        worker = [sys.executable, __file__, "--victim", str(victim), "--work-in", directory]
        with subprocess.Popen(
            [*run, "--", *worker], env=environment, stdout=subprocess.PIPE, text=True
        ) as job:
            while not (marker := next(directory.glob("victim-*"), None)):
                if job.poll() is not None:
                    sys.exit("the job ended before a worker could be killed")
                time.sleep(0.001)
            killed_at = time.monotonic()
            os.kill(int(marker.name.removeprefix("victim-")), signal.SIGKILL)
            output, _ = job.communicate()
        events = map(json.loads, (directory / "events").read_text().splitlines())
        deaths = [(e["worker"], e.get("signal")) for e in events if e["type"] == "worker_failed"]
        if job.returncode or deaths != [(victim, signal.SIGKILL)]:
            sys.exit(f"the job exited {job.returncode} after these deaths: {deaths}")
        resumed_at = max(float(path.read_text()) for path in directory.glob("survivor-*"))
    return Outcome(_printed_values(output), resumed_at - killed_at)


def train_alone() -> dict[str, str]:
    return _printed_values(subprocess.check_output([sys.executable, SCRIPT], text=True))


def _printed_values(output: str) -> dict[str, str]:
    """Return the last accuracy, and the digests that the workers printed, which should be one."""
    digests = sorted(set(re.findall(r"digest (\w+)", output)))
    return {"accuracy": re.findall(r"accuracy (\S+)", output)[-1], "digest": " ".join(digests)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--victim", type=int, choices=range(WORKERS), default=0, help="default: 0, the leader"
    )
    parser.add_argument("--work-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work_in:
        work(options.work_in, options.victim)
        return

    plan = f"worker {options.victim} gets SIGKILL in step {FATAL_STEP}"
    print(f"Training on {WORKERS} workers; {plan}.", flush=True)
    disturbed = train_and_kill(options.victim)
    print("Training again in one undisturbed process.", flush=True)
    alone = train_alone()
    print(f"\ntest accuracy        {disturbed.printed['accuracy']}")
    stall = disturbed.stall
    print(f"stall                {stall:.3f} s, from SIGKILL to the next finished step")
    print(f"digest, one killed   {disturbed.printed['digest']}")
    print(f"digest, undisturbed  {alone['digest']}")
    if disturbed.printed["digest"] != alone["digest"]:
        sys.exit("The digests differ.")
    print("The digests are equal.")


if __name__ == "__main__":
    main()
