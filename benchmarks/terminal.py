"""Time the echo of a key typed in `shoal shell`, on loopback: `python -m benchmarks.terminal`.

A program on the node echoes each key. The peer is the same program on a local terminal.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Sequence
from contextlib import closing

import pexpect

from benchmarks.controller import shoal_up
from benchmarks.support.figures import print_figure

TARGET_MS = 20
ECHO = ["sh", "-c", "stty raw -echo; printf ready; exec cat"]
PAUSE = 0.02  # between keys, so that every process on the way has gone back to sleep


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=200)
    options = parser.parse_args(argv)
    with shoal_up() as cluster:
        environment = os.environ | {"SHOAL_HOME": str(cluster.home)}
        environment.pop("SHOAL_ADDRESS", None)
        shell = [sys.executable, "-m", "shoal", "shell", "--", *ECHO]
        with closing(_spawn(shell, environment)) as ours, closing(_spawn(ECHO, None)) as local:
            pairs = [(_echo_ms(ours), _echo_ms(local)) for _ in range(options.keys)]
    remote, direct = zip(*pairs, strict=True)
    print_figure("a key's echo in shoal shell, ms", remote, below=TARGET_MS)
    print_figure("  its 99th percentile", [statistics.quantiles(remote, n=100)[-1]])
    print_figure("a key's echo on a local terminal, ms", direct)


def _spawn(command: list[str], environment: dict[str, str] | None) -> pexpect.spawn:
    child = pexpect.spawn(command[0], command[1:], env=environment)
    child.delaybeforesend = child.delayafterread = None
    child.expect_exact("ready")
    return child


def _echo_ms(child: pexpect.spawn) -> float:
    time.sleep(PAUSE)
    start = time.perf_counter()
    child.send("x")
    child.expect_exact("x")
    return 1000 * (time.perf_counter() - start)


if __name__ == "__main__":
    main(sys.argv[1:])
