"""Run the soak's parts side by side, and add up their counts.

A part that has passed is not run again, so the same command goes on with an interrupted soak.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.support import loopback
from soak.journal import COMPUTATIONS, undisturbed


def parse_arguments():
    parser = argparse.ArgumentParser(prog="make soak ARGS=", description=__doc__)
    parser.add_argument("--seed", type=int, default=int.from_bytes(os.urandom(3)))
    parser.add_argument("--parts", type=numbers, default="1-40", help="such as 7, or 1-40")
    parser.add_argument("--faults", type=int, default=250, help="the fewest in each part")
    parser.add_argument("--at-once", type=int, default=3 * len(os.sched_getaffinity(0)))
    parser.add_argument("--out", type=Path, default="build/soak", help="for results and logs")
    return parser.parse_args()


def numbers(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def run_part(number, arguments, folder):
    """Run a part unless it has passed, print how it went, and return its result."""
    directory = folder / f"part-{number}"
    stored = directory.with_suffix(".json")
    if stored.exists() and not (result := json.loads(stored.read_text()))["violations"]:
        return result
    stored.unlink(missing_ok=True)
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    words = [directory, f"{arguments.seed}/{number}", arguments.faults]
    with (directory / "log").open("w") as log:
        command = loopback.confined([sys.executable, "-m", "soak.part", *map(str, words)])
        code = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    crash = {"faults": {}, "violations": [f"errors: the part exited with code {code}"]}
    result = json.loads(stored.read_text()) if stored.exists() else crash
    if result["violations"]:
        replay = f"--seed {arguments.seed} --parts {number} --faults {arguments.faults}"
        lines = [f"part {number} FAILED", *result["violations"], f"Its files are in {directory}"]
        print("\n  ".join([*lines, f"Replay it: make soak ARGS='{replay}'"]), flush=True)
    else:
        print(f"part {number} passed, with {sum(result['faults'].values())} faults", flush=True)
        shutil.rmtree(directory)
    return result


def summary(results):
    totals = defaultdict(Counter)
    for result in results:
        for table in result.keys() - {"violations"}:
            totals[table].update(result[table])
    for table, counts in sorted(totals.items()):
        yield f"\n{table}" + ("" if table == "seen" else f": {counts.total()}")
        yield from (f"{count:8} {name}" for name, count in sorted(counts.items()))
    failed = sum(bool(result["violations"]) for result in results)
    yield f"\n{len(results) - failed} parts passed, and {failed} failed."


def main():
    arguments = parse_arguments()
    if obstacle := loopback.why_unavailable():
        sys.exit(f"the soak needs namespaces, and cannot make them: {obstacle}")
    folder = arguments.out.absolute() / f"{arguments.seed}-{arguments.faults}"
    folder.mkdir(parents=True, exist_ok=True)
    print(f"The seed is {arguments.seed}, and the results go to {folder}", flush=True)
    with ThreadPoolExecutor(arguments.at_once) as pool:
        if not (digests := folder / "digests.json").exists():
            found = dict(zip(COMPUTATIONS, pool.map(undisturbed, COMPUTATIONS), strict=True))
            digests.write_text(json.dumps(found))
        results = list(pool.map(lambda part: run_part(part, arguments, folder), arguments.parts))
    print(*summary(results), sep="\n")
    return any(result["violations"] for result in results)


if __name__ == "__main__":
    sys.exit(main())
