"""The tables of `squeue` and `sinfo`: their formats (`-o` and `-O`) and their sorting (`-S`)."""

import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from shoal.compat.slurm import messages
from shoal.compat.slurm.messages import UsageError, quoted
from shoal.compat.slurm.syntax.getopt import Parsed
from shoal.display.escaping import escape_controls

R = TypeVar("R")

MAX_WIDTH = 10_000
_LONG_WIDTH = 20
_LEAST_FITTED_WIDTH = 9
_SHORT = re.compile(r"%(\.?)(#|-?\d*)(.?)((?:[^%]|%%)*)", re.DOTALL)
_LONG = re.compile(r"([^:]*)(?::(\.?)(\d*)(.*))?", re.DOTALL)


class Field(NamedTuple, Generic[R]):
    """Something that a table can show of a row. `letter` is for `-o`, and `names` are for `-O`."""

    letter: str
    names: str
    title: str
    value: Callable[[R], object]
    order: Callable[[R], Any] | None = None  # the key to sort by, if that is not the value


class Column(NamedTuple, Generic[R]):
    """A field in a table. A `width` pads and cuts it, and None makes it fit every row."""

    field: Field[R]
    width: int | None = 0
    is_right: bool = False
    suffix: str = ""


def constant(letter: str, names: str, title: str, value: str) -> Field[Any]:
    """Return a field for something that shoal does not have, with Slurm's value for "none"."""
    return Field(letter, names, title, lambda _: value)


def chosen_format(
    options: Parsed, default: str, fields: Sequence[Field[R]], layouts: Iterable[str]
) -> list[Column[R]]:
    """Return the columns of `-o` or `-O`. One of the flags in `layouts` wins over a variable."""
    for name, value, variable in reversed(options.given):
        is_overridden = variable and any(map(options.has, layouts))
        if name in ("format", "Format") and value and not is_overridden:
            return (parse_short if name == "format" else parse_long)(value, fields)
    return parse_short(default, fields)


def parse_short(text: str, fields: Sequence[Field[R]]) -> list[Column[R]]:
    """Parse a value of `-o`, such as `%.18i %j`. As in Slurm, a wrong letter is only reported."""
    by_letter = {field.letter: field for field in fields if field.letter}
    if text == "%all":
        text = "|".join(f"%{letter}" for letter in by_letter)
    prefix = re.match("(?:[^%]|%%)*", text, re.DOTALL)
    assert prefix
    columns: list[Column[R]] = [
        Column(constant("", "", "", ""), suffix=prefix[0].replace("%%", "%"))
    ]
    for dot, width, letter, suffix in _SHORT.findall(text[prefix.end() :]):
        if letter not in by_letter:
            messages.error(f"Invalid format specification: {letter}")
        field = by_letter.get(letter) or constant("", "", "", "")
        fixed = None if width == "#" else 0 if width.startswith("-") else parse_width(width or "0")
        columns.append(Column(field, fixed, bool(dot), suffix.replace("%%", "%")))
    return columns


def parse_long(text: str, fields: Sequence[Field[R]]) -> list[Column[R]]:
    """Parse a value of `-O`, such as `JobID:.10,Name:30|`."""
    by_name = {name: field for field in fields for name in field.names.split()}
    if text.lower() == "all":
        return parse_short("%all", fields)
    columns = []
    for word in filter(None, text.split(",")):
        match = _LONG.fullmatch(word)
        assert match
        name, dot, width, suffix = match.groups()
        if (field := by_name.get(name.strip().lower())) is None:
            raise UsageError(
                f"Invalid format specification: {quoted(name)}. "
                f"The fields are: {' '.join(sorted(by_name))}"
            )
        fixed = _LONG_WIDTH if width is None else parse_width(width or "0")
        columns.append(Column(field, fixed, bool(dot), suffix or ""))
    return columns


def parse_width(digits: str) -> int:
    if len(digits) > 9 or int(digits) > MAX_WIDTH:
        raise UsageError(f"a field may be at most {MAX_WIDTH} characters wide.")
    return int(digits)


def sort_rows(rows: list[R], keys: str, fields: Sequence[Field[R]]) -> None:
    """Sort by a value of `-S`, such as `P,-t`: fields' letters or names, with `-` for falling."""
    known = {name: field for field in fields for name in (field.letter, *field.names.split())}
    chosen = []
    for word in filter(None, keys.split(",")):
        name = word.lstrip("+-#%")
        if name[1:] and name.lower() in known:
            chosen.append((word[0], known[name.lower()]))
            continue
        found = re.findall("([+-]?)([A-Za-z])", word)
        chosen += [(sign, known[letter]) for sign, letter in found if letter in known]
    for sign, field in reversed(chosen):
        rows.sort(key=field.order or field.value, reverse=sign == "-")


def print_table(rows: Sequence[R], columns: Sequence[Column[R]], options: Parsed) -> None:
    has_header = not options.has("noheader")
    if has_header and (options.has("long") or options.has("iterate")):
        print(time.strftime("%a %b %d %H:%M:%S %Y"))
    cells = []
    for field, width, is_right, suffix in columns:
        texts = [field.title] * has_header + list(map(str, map(field.value, rows)))
        if not _is_plain("".join(texts)):
            texts = list(map(printable, texts))
        if width is None:
            width = max([_LEAST_FITTED_WIDTH, *map(len, texts)])
        form = f"%{'' if is_right else '-'}{width}.{width}s" if width else "%s"
        form += suffix.replace("%", "%%")
        cells.append([form % text for text in texts])
    print_lines(map("".join, zip(*cells, strict=True)))


def print_lines(lines: Iterable[str]) -> None:
    sys.stdout.write("".join(f"{line}\n" for line in lines))


def printable(text: str) -> str:
    """Return a value so that it stays on its line. Other users choose their jobs' names."""
    return text if _is_plain(text) else escape_controls(text)


def _is_plain(text: str) -> bool:
    return text.isascii() and text.isprintable()
