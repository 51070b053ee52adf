"""Time a training step between hosts beside DDP's: `python -m benchmarks.training_between_hosts`.

The hosts are network namespaces with links of 400 Mbit/s, and the nodes of one `shoal up`. In one
job `Run`, `train` and DDP on Gloo take turns at training an MLP with 8.4 MB of gradients. DDP
accumulates the same batches under `no_sync`, and has buckets of 1 MiB, so that it too sends during
the backward pass. A slow backward pass sleeps in each layer, as a host waits for its GPU.

shoal must end with the bits of a lone process, and DDP close to them. What crosses the links is
read from the kernel's counters.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.controller import shoal_up
from benchmarks.support import links, loopback
from benchmarks.support.figures import print_figure, print_ratio
from benchmarks.support.network import address
from benchmarks.workers import between_hosts_training as worker

SIDES = {"run": "Run", "train": "train", "gloo": "DDP on Gloo"}


class Layout(NamedTuple):
    """Some hosts, the cases to run on them, and the targets for the time and for the traffic."""

    hosts: int
    workers_on_each: int
    cases: list[tuple[int, float]]  # partitions, and the seconds of a backward pass
    most_time: float | None
    most_gradients: float | None = None


LAYOUTS = {
    "4x1": Layout(4, 1, [(4, 0), (16, 0), (4, 0.25), (16, 0.25)], 1.1),
    "2x2": Layout(2, 2, [(4, 0), (4, 0.25)], 1.0),
    "3x1": Layout(3, 1, [(8, 0), (8, 0.25)], 1.6),
    "8x1": Layout(8, 1, [(8, 0)], None, 1.85),
}


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--partitions", nargs="+", type=int, help="leave the other cases out")
    parser.add_argument("--mbits", type=float, default=400)
    parser.add_argument("--bucket-mb", type=float, default=1, help="DDP's bucket_cap_mb")
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--steps", type=int, default=5, help="timed in each turn")
    options = parser.parse_args(argv)
    loopback.enter()
    layouts = [LAYOUTS[name] for name in options.layouts]
    holders = links.make_hosts(max(layout.hosts for layout in layouts), options.mbits)
    for layout in layouts:
        cases = [case for case in layout.cases if case[0] in (options.partitions or case[:1])]
        ranks = _run_job(options, layout, cases, holders)
        for number, (partitions, slowness) in enumerate(cases):
            turns = {side: [rank[number][side] for rank in ranks] for side in SIDES}
            _check(turns, partitions, options.steps)
            name = f"{layout.hosts} hosts of {layout.workers_on_each}, {partitions} partitions"
            _print_case(name + (", slow" if slowness else ""), layout, turns)


def _run_job(options: argparse.Namespace, layout: Layout, cases: list, holders: list[int]) -> list:
    """Return what each worker found, by case, side and turn."""
    # A node is named after the process whose namespace its workers enter.
    config = "".join(
        f'[nodes.n{holder}]\ncpus = {layout.workers_on_each}\naddress = "{address(host)}"\n'
        for host, holder in enumerate(holders[: layout.hosts])
    )
    enter = ["sh", "-c", 'exec nsenter --target "${SHOAL_NODE#n}" --net "$@"', "sh"]
    workers = layout.hosts * layout.workers_on_each
    with (
        tempfile.TemporaryDirectory() as directory,
        shoal_up(config) as cluster,
    ):
        plan = vars(options) | {"cases": cases, "directory": directory, "device": links.DEVICE}
        command = [*enter, sys.executable, worker.__file__, json.dumps(plan)]
        job = cluster.client.submit(command, workers=workers)
        if cluster.client.wait(job).state != "succeeded":
            sys.exit(cluster.client.logs(job))
        return [torch.load(Path(directory, f"{rank}.pt")) for rank in range(workers)]


def _check(turns: dict[str, list], partitions: int, steps: int) -> None:
    """Compare the change of the weights, in every worker and turn, with that in a lone process."""
    alone = {side: worker.take_turn(side, partitions, 0, steps) for side in ("run", "train")}
    for side, ranks in turns.items():
        for turn in (turn for rank in ranks for turn in rank):
            if side in alone and turn["digest"] != alone[side]["digest"]:
                sys.exit(f"{SIDES[side]} did not end with the bits of a lone process")
            expected = alone["run"]["change"]
            if not (turn["change"] - expected).norm() < 0.01 * expected.norm():
                sys.exit(f"{SIDES[side]} did not train as a lone process does")


def _print_case(name: str, layout: Layout, turns: dict[str, list]) -> None:
    ms, traffic = {}, {}
    for side, ranks in turns.items():
        by_turn = list(zip(*ranks, strict=True))
        ms[side] = [1e3 * max(statistics.median(x["seconds"]) for x in turn) for turn in by_turn]
        traffic[side] = [max(x["gradients"] for x in turn) for turn in by_turn]
        print_figure(f"{name}, ms: {SIDES[side]}", ms[side])
    for side in ("run", "train"):
        print_ratio(f"{name}: {SIDES[side]} / DDP", ms[side], ms["gloo"], below=layout.most_time)
    for side in ("train", "gloo"):
        most = None if side == "gloo" else layout.most_gradients
        print_figure(
            f"  gradients through the busiest link: {SIDES[side]}", traffic[side], below=most
        )


if __name__ == "__main__":
    main(sys.argv[1:])
