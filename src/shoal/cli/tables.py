"""Printing tables as plain-text columns, which read well on a terminal and in a pipe."""

from collections.abc import Iterable, Sequence

from shoal.cli.terminal import escape_controls


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print rows in aligned columns, without cutting or wrapping any cell.

    An empty cell is shown as a dash, so that scripts can count columns.
    """
    lines = [["-" if cell in (None, "") else _text(cell) for cell in row] for row in rows]
    if header:
        lines.insert(0, [title.upper() for title in header])
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(line, widths, strict=True)
        print("  ".join(cell + " " * (width - _width(cell)) for cell, width in cells).rstrip())


def _width(text: str) -> int:
    """Return how many of a terminal's columns `text` takes."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len  # slow to load

    return cell_len(text)


def _text(cell: object) -> str:
    return escape_controls(str(cell).replace("\n", "\\n").replace("\t", "\\t"))
