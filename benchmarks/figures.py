"""Printing a figure beside its target."""

import statistics
from collections.abc import Sequence


def print_figure(
    name: str, trials: Sequence[float], *, below: float | None = None, above: float | None = None
) -> None:
    """The median, and the least and the most if there are several."""
    median = statistics.median(trials)
    row = f"{name:56}{median:9.4g}"
    if len(trials) > 1:
        row += f" ({min(trials):.4g} to {max(trials):.4g})"
    if below is not None:
        row += f"  target at most {below:g}: {'met' if median <= below else 'MISSED'}"
    if above is not None:
        row += f"  target at least {above:g}: {'met' if median >= above else 'MISSED'}"
    print(row, flush=True)
