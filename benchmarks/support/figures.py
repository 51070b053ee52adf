"""Printing a benchmark's result beside its target, and recording it for `make bench`'s table."""

import json
import os
import statistics
from collections.abc import Sequence

# The environment variable that names the JSON Lines file to which results are appended.
RECORD = "BENCHMARK_RECORD"


def print_figure(
    name: str, trials: Sequence[float], *, below: float | None = None, above: float | None = None
) -> None:
    """Print and record the median of `trials`, their range, and whether the target is met."""
    median = statistics.median(trials)
    figure, target = _rounded(median), ""
    if len(trials) > 1:
        figure += f" ({_rounded(min(trials))} to {_rounded(max(trials))})"
    if below is not None:
        target = f"at most {below:g}: {'met' if median <= below else 'MISSED'}"
    if above is not None:
        target = f"at least {above:g}: {'met' if median >= above else 'MISSED'}"
    print(f"{name:64} {figure:26} {target}".rstrip(), flush=True)
    record(row=[name.strip(), figure, target])


def print_ratio(name: str, ours: Sequence[float], theirs: Sequence[float], **target) -> None:
    """Print and record the ratios of our trials to a peer's, paired in order."""
    print_figure(name, [a / b for a, b in zip(ours, theirs, strict=True)], **target)


def record(**entry: object) -> None:
    if path := os.environ.get(RECORD):
        with open(path, "a") as file:
            print(json.dumps(entry), file=file)


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.3g}"
