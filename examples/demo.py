"""Train digits.py on 4 workers, SIGKILL one half way, and compare with an undisturbed process.

Training takes a fraction of a second, so the victim waits in the middle of a round until this
script has killed it. Every worker notes when it maps in each round. The stall runs from just before
the SIGKILL until the last survivor maps in the following round: by then the broken round has been
redone, the victim's partitions included, and its result has reached them all.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import shoal

WORKERS = 4
FATAL_ROUND = 150
TIMEOUT = 300


@dataclass
class Outcome:
    printed: dict[str, str]
    stall: float


def work(folder: Path, victim: int) -> None:
    """What each worker runs: digits.py, with a `map` that takes notes."""
    import digits

    slot, is_replacement = int(os.environ["SHOAL_WORKER"]), os.environ["SHOAL_RESTARTS"] != "0"
    first_mapped: dict[int, float] = {}

    def gradient(state, data):
        iteration = shoal.current().iteration
        first_mapped.setdefault(iteration, time.monotonic())
        if slot == victim and iteration == FATAL_ROUND and not is_replacement:
            (folder / f"victim-{os.getpid()}").touch()
            time.sleep(TIMEOUT)
        return digits.gradient(state, data)

    digits.main(gradient)
    if not is_replacement:
        (folder / f"survivor-{slot}").write_text(str(first_mapped[FATAL_ROUND + 1]))


def train_and_kill(victim: int = 0) -> Outcome:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Its own home and no address, so that the workers are on this machine, within reach.
        environment = os.environ | {"SHOAL_HOME": name}
        environment.pop("SHOAL_ADDRESS", None)
        run = [sys.executable, "-m", "shoal", "run", "-n", f"2:{WORKERS}"]
        run += ["--events", folder / "events", "--time-limit", str(TIMEOUT)]
        worker = [sys.executable, __file__, "--victim", str(victim), "--work-in", folder]
        with subprocess.Popen(
            [*run, "--", *worker], env=environment, stdout=subprocess.PIPE, text=True
        ) as job:
            while not (mark := next(folder.glob("victim-*"), None)):
                if job.poll() is not None:
                    sys.exit("the job ended before a worker could be killed")
                time.sleep(0.001)
            killed_at = time.monotonic()
            os.kill(int(mark.name.removeprefix("victim-")), signal.SIGKILL)
            output, _ = job.communicate()
        events = map(json.loads, (folder / "events").read_text().splitlines())
        deaths = [(e["worker"], e.get("signal")) for e in events if e["type"] == "worker_failed"]
        if job.returncode or deaths != [(victim, signal.SIGKILL)]:
            sys.exit(f"the job exited {job.returncode} after these deaths: {deaths}")
        resumed_at = max(float(note.read_text()) for note in folder.glob("survivor-*"))
    return Outcome(_facts(output), resumed_at - killed_at)


def train_alone() -> dict[str, str]:
    command = [sys.executable, Path(__file__).with_name("digits.py")]
    return _facts(subprocess.check_output(command, text=True))


def _facts(output: str) -> dict[str, str]:
    """The last two words of each line, which leaves out the mark of the worker."""
    return dict(line.split()[-2:] for line in output.splitlines())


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

    plan = f"worker {options.victim} gets SIGKILL in round {FATAL_ROUND}"
    print(f"Training on {WORKERS} workers; {plan}.", flush=True)
    disturbed = train_and_kill(options.victim)
    print("Training again in one undisturbed process.", flush=True)
    alone = train_alone()
    print(f"\ntest accuracy        {disturbed.printed['accuracy']}")
    print(f"stall                {disturbed.stall:.3f} s, from SIGKILL to the next finished round")
    print(f"digest, one killed   {disturbed.printed['digest']}")
    print(f"digest, undisturbed  {alone['digest']}")
    if disturbed.printed["digest"] != alone["digest"]:
        sys.exit("The digests differ.")
    print("The digests are equal.")


if __name__ == "__main__":
    main()
