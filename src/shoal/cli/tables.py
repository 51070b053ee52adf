"""Records as columns of plain text, which read well on a terminal and in a pipe."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from shoal.cli.terminal import plain


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Nothing is cut or wrapped. An empty cell shows as a dash, so that columns can be counted."""
    lines = [["-" if cell in (None, "") else _text(cell) for cell in row] for row in rows]
    if header:
        lines.insert(0, [title.upper() for title in header])
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(line, widths, strict=True)
        print("  ".join(cell + " " * (width - cell_len(cell)) for cell, width in cells).rstrip())


def _text(cell: object) -> str:
    return plain(str(cell).replace("\n", "\\n").replace("\t", "\\t"))
