"""See how costs grow, at ten times the usual size and more: `python -m benchmarks.growth`.

Each figure is the cost of a unit of work at the large size over that at the small: 1 is linear.
"""

import argparse
import json
import resource
import sqlite3
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from time import perf_counter

from benchmarks.cluster import run_jobs, seconds
from benchmarks.controller import shoal_up
from benchmarks.support.figures import print_figure

MIB = 1 << 20


def main(argv: Sequence[str] = ()) -> None:
    measures = {f.__name__: f for f in (state, partitions, workers, rounds, history)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    if options.worker:
        _work(**json.loads(options.worker))
        return
    for name in options.only:
        measures[name]()


def state() -> None:
    small, large = (_run(2, floats=size * MIB // 4, rounds=8) for size in (100, 1024))
    _print_growth("an iteration, by state: 100 MiB to 1 GiB", small, large, 10.24)
    many = _run(2, floats=100 * MIB // 4, rounds=4, partitions=64)
    for name, run, size in (
        ("1 GiB, 2 partitions", large, 1024),
        ("100 MiB, 64 partitions", many, 100),
    ):
        for role, peak in zip(("other", "leader"), sorted(run["peaks"]), strict=True):
            print_figure(f"peak memory in states, {name}: {role}", [peak / size / MIB])


def partitions() -> None:
    small, large = (_run(2, partitions=count, rounds=20) for count in (1000, 10_000))
    _print_growth("an iteration, by partitions: 1,000 to 10,000", small, large, 10)
    _print_growth("the call's start, likewise", small, large, 10, "start")


def workers() -> None:
    small, large = (_run(count, partitions=count, rounds=200) for count in (4, 32))
    _print_growth("an iteration, by workers: 4 to 32", small, large, 8)
    _print_growth("the whole job, likewise", small, large, 8, "job")


def rounds() -> None:
    small, large = (_run(2, rounds=count) for count in (100_000, 1_000_000))
    _print_growth("an iteration, by iterations: 100,000 to a million", small, large, 1)
    grown = (max(large["peaks"]) - max(small["peaks"])) / MIB
    print_figure("  more peak memory after a million iterations, MiB", [grown], below=1)


def history() -> None:
    """Compare job calls on a history of 100,000 jobs and of 20, made by copying one job's rows."""
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryDirectory() as full:
        for home, count in (Path(empty), 20), (Path(full), 100_000):
            with shoal_up(home=home) as cluster:
                run_jobs(cluster.client, 1)
            _copy_first_job(home / "shoal.db", count)
        with shoal_up(home=Path(empty)) as new, shoal_up(home=Path(full)) as old:
            calls = {
                "submit, to finished": lambda client: run_jobs(client, 1),
                "jobs": lambda client: client.jobs(history=20),
            }
            for name, call in calls.items():
                pairs = [
                    [seconds(lambda c=c, f=call: f(c.client)) for c in (new, old)]
                    for _ in range(50)
                ]
                few, many = map(statistics.median, zip(*pairs, strict=True))
                print_figure(f"{name}: with 100,000 jobs over with 20", [many / few], below=1.2)


def _copy_first_job(database: Path, count: int) -> None:
    numbers = f"WITH RECURSIVE n(i) AS (SELECT 2 UNION ALL SELECT i + 1 FROM n WHERE i < {count})"
    record = """CAST(replace(CAST(record AS TEXT), '"job":"1"', '"job":"' || i || '"') AS BLOB)"""
    others = {"jobs": "user, queue, state, finished_at,", "specs": "", "workers": "slot,"}
    with closing(sqlite3.connect(database)) as db, db:
        for table, columns in (others | {"events": "seq,"}).items():
            first = f"(SELECT * FROM {table} WHERE {'id' if table == 'jobs' else 'job'} = 1)"
            db.execute(
                f"{numbers} INSERT INTO {table} SELECT i, {columns} {record} FROM n, {first}"
            )


def _print_growth(name: str, small: dict, large: dict, factor: float, key: str = "round") -> None:
    amounts = f"{small[key] * 1000:.4g} to {large[key] * 1000:.4g} ms"
    print_figure(f"{name} ({amounts})", [large[key] / small[key] / factor])


def _run(count: int, **settings: int) -> dict:
    launcher = [sys.executable, "-m", "shoal", "run", "-n", f"{count}:{count}", "--"]
    worker = [sys.executable, "-m", "benchmarks.growth", "--worker", json.dumps(settings)]
    start = perf_counter()
    lines = subprocess.check_output([*launcher, *worker], text=True).splitlines()
    reports = [json.loads(line.partition(" ")[2]) for line in lines]
    leader = next(report for report in reports if "round" in report)
    return leader | {"job": perf_counter() - start, "peaks": [r["peak"] for r in reports]}


def _work(rounds: int, floats: int = 100, partitions: int = 2) -> None:
    import numpy as np

    from shoal import iterate

    def peak() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def update(state, total):
        # Memory is first touched in the early iterations, so the later half is timed.
        if state[0] in (0, rounds // 2, rounds - 1):
            marks.append(perf_counter())
        if total[-1] != partitions:
            raise ValueError(f"the total is {total[-1]}")
        state += 1
        return state

    marks, before = [perf_counter()], peak()
    result = iterate(
        np.zeros(floats, np.float32),
        partitions=partitions,
        load=int,
        map=lambda state, _: np.ones_like(state),
        update=update,
        iterations=rounds,
        rebalance=False,  # the times are the leader's, which must stay the leader
    )
    report = {"peak": peak() - before}
    if result.is_leader:
        timed = rounds - 1 - rounds // 2
        report |= {"start": marks[1] - marks[0], "round": (marks[3] - marks[2]) / timed}
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1:])
