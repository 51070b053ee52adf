"""Writing the results table and plot, from what each benchmark recorded when it last ran."""

import json
import os
import platform
from collections.abc import Sequence
from pathlib import Path

SIDES = {
    "shm": ("shoal, shared memory", "tab:blue", "-"),
    "mpich": ("MPICH", "tab:blue", ":"),
    "tcp": ("shoal, TCP", "tab:orange", "-"),
    "gloo": ("Gloo", "tab:orange", ":"),
}


def write(directory: Path, names: Sequence[str]) -> None:
    cores = len(os.sched_getaffinity(0))
    lines = [
        f"# Benchmarks\n\n{cores} cores, {platform.machine()}, Python {platform.python_version()}"
    ]
    for name in names:
        if (path := directory / f"{name}.jsonl").exists():
            entries = [json.loads(line) for line in path.read_text().splitlines()]
            lines += [f"\n## {name}\n", "| | median (least to most) | target |", "|---|---|---|"]
            lines += [f"| {' | '.join(entry['row'])} |" for entry in entries if "row" in entry]
            if points := [entry["point"] for entry in entries if "point" in entry]:
                _plot(points, directory / f"{name}.png")
                lines.append(f"\n![Time against message size]({name}.png)")
    (directory / "results.md").write_text("\n".join(lines) + "\n")
    print(f"\nThe table is in {directory / 'results.md'}")


def _plot(points: list[dict], path: Path) -> None:
    from matplotlib.figure import Figure

    operations = list(dict.fromkeys(point["operation"] for point in points))
    figure = Figure(figsize=(3.2 * len(operations), 3.6), layout="constrained")
    panels = figure.subplots(1, len(operations), sharey=True, squeeze=False)[0]
    for panel, operation in zip(panels, operations, strict=True):
        own = [point for point in points if point["operation"] == operation]
        sizes = [point["bytes"] for point in own]
        for side, (label, colour, style) in SIDES.items():
            times = [point[side] * 1e6 for point in own]
            panel.loglog(sizes, times, style, marker=".", color=colour, label=label)
        panel.set(title=operation, xlabel="bytes on each of 2 ranks")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("µs for a call")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=80)
