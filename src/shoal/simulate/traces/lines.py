"""Reading a trace file's lines, and finding the header, separator and rows of its table."""

import csv
import gzip
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from shoal.errors import InvalidArgument
from shoal.simulate.traces import cells
from shoal.simulate.traces.model import Row, Unusable

MAX_LINES = 2_000_000
_LONGEST_LINE = 100_000
_SEPARATORS = "|,;\t"
_TOTAL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)
# sacct does not quote the bars that users write in these columns.
_FREE_TEXT = ("jobname", "constraints", "comment", "workdir", "submitline")
TOTALS = Unusable("it is a row of totals")


class Header(NamedTuple):
    """A table's header row: its line number, its separator and its normalized column names."""

    line: int
    separator: str
    columns: list[str]


def lines_of(path: Path) -> Iterator[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 1), ""), 1):
                if len(line) > _LONGEST_LINE:
                    raise InvalidArgument(f"line {number} has over {_LONGEST_LINE:,} characters.")
                if number > MAX_LINES:
                    raise InvalidArgument(f"it has over {MAX_LINES:,} lines. Take a part of it.")
                yield line
    except UnicodeDecodeError:
        raise InvalidArgument("this is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidArgument(f"cannot be read ({cause}). Check the path.") from None


def headers_in(lines: Sequence[str], rename: Callable[[str], str]) -> Iterator[Header]:
    """Yield every candidate header: each line, split by each separator that it contains."""
    for number, line in enumerate(lines, 1):
        for separator in filter(line.__contains__, _SEPARATORS):
            names = (re.sub(r"[\W_]", "", name).lower() for name in line.split(separator))
            yield Header(number, separator, list(map(rename, names)))


def rows_below(header: Header, lines: Iterable[str]) -> Iterator[tuple[int, Row | Unusable]]:
    """Yield each row's line number with its cells, or with the reason that it is unusable.

    `lines` must begin at the header. Empty rows, comments and repeats of the header are left out.
    """
    twice = [name for name, count in Counter(header.columns).items() if name and count > 1]
    if twice:
        raise InvalidArgument(f"line {header.line}: two columns give the {twice[0]}. Remove one.")
    # sacct quotes nothing, so a quotation mark in a job's name must not open a field.
    is_quoted = header.separator != "|"
    reader = csv.reader(
        lines,
        delimiter=header.separator,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    number = header.line
    try:
        titles = [_unquote(title) for title in next(reader)]
        for raw in reader:
            number, values = header.line + reader.line_num - 1, list(map(_unquote, raw))
            if any(values) and values != titles and not _is_comment(values):
                yield number, _row(header, values, number)
    except csv.Error as error:
        raise InvalidArgument(f"below line {number}: {error}. Check its quotes.") from None


def _unquote(value: str) -> str:
    return value.strip().strip('"').strip()


def _is_comment(values: list[str]) -> bool:
    return values[0].startswith(("#", "```")) and not any(values[1:])


def _row(header: Header, values: list[str], number: int) -> Row | Unusable:
    if values[0].startswith("# "):
        return Unusable("it begins with #, like a comment")
    if _TOTAL.fullmatch(next(filter(None, values))):
        return TOTALS
    named = len(header.columns) - (header.separator == "|" and not header.columns[-1])
    if any(values[named:]):
        texts = [at for at, column in enumerate(header.columns) if column in _FREE_TEXT]
        if header.separator != "|" or len(texts) != 1:
            return Unusable("it has more cells than the header")
        text = slice(texts[0], texts[0] + 1 + len(values) - len(header.columns))
        values[text] = ["|".join(values[text])]
    # In locales that separate cells with semicolons, a point often separates thousands.
    if header.separator == ";" and (doubtful := list(filter(cells.is_ambiguous, values))):
        raise InvalidArgument(f"line {number}: {cells.ambiguity_error(doubtful[0])}")
    return {column: value for column, value in zip(header.columns, values, strict=False) if value}
