"""Time stock XGBoost through shoal's server and through its own: `python -m benchmarks.federated`.

The same parties train 100 trees of depth 4 on the breast-cancer data through each server in turn,
and which goes first alternates. A figure is the median of the pairs' ratios. Each server is a
process of its own, and every model is checked against the other server's.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from benchmarks.support import loopback
from benchmarks.support.figures import print_figure
from benchmarks.workers.federated_party import Party, save_breast_cancer, stock_server, train

_SHOAL = [sys.executable, "-m", "shoal", "federated"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parties", nargs="+", type=int, default=[2, 3])
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--tls", action="store_true", help="use mutual TLS on both sides")
    options = parser.parse_args()
    loopback.enter()  # XGBoost's server listens on every interface

    print(f"{'mutual TLS' if options.tls else 'plain'}, {len(os.sched_getaffinity(0))} cores")
    for size in options.parties:
        with ExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            data = save_breast_cancer(directory / "data.npz")
            certs = _make_certs(directory / "certs", size) if options.tls else None
            parties = [stack.enter_context(closing(Party())) for _ in range(size)]
            ours = stack.enter_context(_shoal_server(size, certs and certs / "server"))
            for split in ["rows", "columns"]:
                _compare(parties, ours, data, split, certs, options.pairs)


def _compare(parties, ours, data, split, certs, pairs):
    seconds = {"shoal": [], "XGBoost": []}
    models = set()
    train(parties, ours, data, split, certs=certs, trees=2)  # the parties' first job is slower
    for pair in range(pairs):
        # XGBoost's server can serve only one job. It is up and idle before either side is timed.
        with stock_server(len(parties), certs and certs / "server") as theirs:
            sides = [("shoal", ours), ("XGBoost", theirs)]
            for name, address in reversed(sides) if pair % 2 else sides:
                answers = train(parties, address, data, split, certs=certs)
                results = [answer.get("result") or sys.exit(answer["error"]) for answer in answers]
                seconds[name].append(max(result["seconds"] for result in results))
                models |= {result["sha256"] for result in results}
    if len(models) != 1:
        sys.exit(f"the models differ: {sorted(models)}")
    case = f"{len(parties)} parties, by {split}"
    for name, times in seconds.items():
        print_figure(f"{case}: {name}'s server, s", times)
    ratios = [a / b for a, b in zip(seconds["shoal"], seconds["XGBoost"], strict=True)]
    print_figure(f"{case}: shoal / XGBoost", ratios, below=1.1)


def _make_certs(directory, parties):
    subprocess.check_output([*_SHOAL, "certs", directory, "--parties", str(parties)])
    return directory


@contextmanager
def _shoal_server(parties, bundle):
    files = {"cert": "cert.pem", "key": "key.pem", "client-ca": "ca.pem"}
    tls = [f"--{flag}={bundle}/{name}" for flag, name in files.items() if bundle]
    command = [*_SHOAL, "serve", f"--parties={parties}", "--port=0", *(tls or ["--insecure"])]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, **pipes) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
