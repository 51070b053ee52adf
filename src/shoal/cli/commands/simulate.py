"""`shoal simulate`: replaying a trace of jobs against a config, and printing the outcome."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from shoal.cli.common import JSON, print_json
from shoal.cli.parsing import PATH, argument, command, flag
from shoal.cli.tables import print_table
from shoal.cli.terminal import escape_controls, say
from shoal.errors import InvalidArgument
from shoal.records.jobs import Mode
from shoal.util.units import counted, parse_duration

if TYPE_CHECKING:
    from shoal.simulate.outcome import Outcome

_SECONDS_BETWEEN_LINES = 10.0
_MODE = click.Choice(Mode, case_sensitive=False)


@command()
@argument("trace", "TRACE", "A CSV, sacct -P, or SWF.", type=PATH)
@flag("--config", "FILE", "The queues and the nodes to try.", type=PATH, required=True)
@flag("--mode", None, "Run every job in this mode. A preempted gang loses its work.", type=_MODE)
@flag("--compare", "FILE", "Also try this config.", type=PATH)
@flag("--compare-mode", None, "Also try this mode.", type=_MODE)
@flag("--split", "A=70,B=30", "Where jobs go that name no queue.")
@flag("--nodes", "FILE", "A list like Alibaba's, for the config's nodes.", type=PATH)
@flag("--restart-cost", "TIME", "A job's pause at each restart or change of size.", default="0")
@flag("--checkpoint-every", "TIME", "A preempted gang resumes from its checkpoint.", default="0")
@flag("--report", "FILE.html", "Write plots here.", type=PATH)
@JSON
def simulate(
    trace: Path,
    config: Path,
    mode: Mode | None,
    compare: Path | None,
    compare_mode: Mode | None,
    split: str | None,
    nodes: Path | None,
    restart_cost: str,
    checkpoint_every: str,
    report: Path | None,
    as_json: bool,
) -> None:
    """Replay a trace of jobs on a virtual clock, to see what a config would do."""
    from msgspec.structs import replace

    from shoal.config import load_config
    from shoal.engines.machine import or_this_machine
    from shoal.simulate.outcome import outcome_of
    from shoal.simulate.replay import replay
    from shoal.simulate.scenario import Options, Scenario
    from shoal.simulate.traces import read_nodes, read_trace

    def scenario(path: Path, mode: Mode | None) -> Scenario:
        loaded = load_config(path)
        if nodes is not None:
            loaded = replace(loaded, nodes=tuple(read_nodes(nodes)), unstated=frozenset())
        elif not loaded.nodes:
            say(f"{path} names no node, so the cluster is this machine")
        options = Options(
            mode=mode,
            split=split,
            restart_cost=parse_duration(restart_cost),
            checkpoint_every=parse_duration(checkpoint_every) or None,
        )
        return Scenario(replace(loaded, nodes=tuple(or_this_machine(loaded.nodes))), options)

    if report is not None:
        _check_report_path(report, [trace, config, compare, nodes])
    trials = [(config, mode)]
    if compare or compare_mode:
        trials.append((compare or config, compare_mode or mode))
    scenarios = [scenario(*trial) for trial in trials]
    found, runs = read_trace(trace), []
    for (path, trial_mode), each in zip(trials, scenarios, strict=True):
        is_name_unique = compare is None or compare.name != config.name
        name = f"{path.name if is_name_unique else path}{f', {trial_mode}' if trial_mode else ''}"
        each.assignment.assign(found.jobs, scenarios[0].assignment.guessed)
        with _progress(len(found.jobs)) as report_progress:
            journal = replay(found.jobs, each, report_progress)
        runs.append((outcome_of(name, found, each, journal), journal))
    for outcome, _ in runs:
        if missing := outcome.jobs - outcome.completed:
            jobs = f"{missing:,} of {counted(outcome.jobs, 'job')}"
            say(f"{jobs} did not complete under {outcome.name}, and the means leave them out")
    if report is not None:
        from shoal.simulate.report import report as as_html

        report.write_bytes(as_html(trace.name, runs))
        say(f"the report is in {report}")
    _print([outcome for outcome, _ in runs], as_json)


def _check_report_path(report: Path, inputs: Sequence[Path | None]) -> None:
    if report.is_dir() or not report.absolute().parent.is_dir():
        raise InvalidArgument(f"--report {report} must name a file in a directory that exists.")
    if report.resolve() in [path.resolve() for path in inputs if path]:
        raise InvalidArgument(f"--report would overwrite {report}. Name another file.")


def _print(outcomes: Sequence["Outcome"], as_json: bool) -> None:
    from shoal.simulate import summary

    if as_json:
        outcomes[0].compared = outcomes[1] if outcomes[1:] else None
        print_json(outcomes[0])
        return
    print_table(
        [], [["replay", *(each.name for each in outcomes)], *summary.side_by_side(outcomes)]
    )
    for outcome in outcomes:
        if len(outcome.queues) > 1:
            print(f"\n{escape_controls(outcome.name)}:" if outcomes[1:] else "")
            print_table(*summary.by_queue(outcome))
    sections = {"Left out": summary.left_out(outcomes), "Assumed": summary.assumed(outcomes)}
    for title, lines in sections.items():
        if lines:
            print(f"\n{title}:", *(f"- {escape_controls(line)}" for line in lines), sep="\n")


@contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that reports how many of `total` jobs have been replayed.

    It draws a progress bar on a terminal, and otherwise prints a line at intervals.
    """
    from rich.console import Console
    from rich.progress import Progress

    is_terminal = sys.stderr.isatty()
    pause = 0.2 if is_terminal else _SECONDS_BETWEEN_LINES
    due = time.monotonic() + pause

    def report_progress(done: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + pause
            if is_terminal:
                bar.update(task, completed=done, refresh=True)
            else:
                say(f"replayed {done:,} of {total:,} jobs")

    bar = Progress(
        console=Console(stderr=True, quiet=not is_terminal), auto_refresh=False, transient=True
    )
    task = bar.add_task(f"replaying {total:,} jobs", total=total)
    with bar:
        yield report_progress
