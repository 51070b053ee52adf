"""Reading a batch script: the checks that Slurm makes, and its `#SBATCH` lines."""

import codecs
import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain, compress, count, islice
from typing import IO, NamedTuple

from shoal.compat.slurm.messages import UsageError, quoted
from shoal.compat.slurm.submit.options import flags_of
from shoal.compat.slurm.syntax import getopt
from shoal.compat.slurm.syntax.getopt import Given
from shoal.records.batch import MAX_SCRIPT_BYTES

NO_HETEROGENEOUS_JOBS = "shoal has no heterogeneous jobs. Submit each part as a job of its own."
MAX_HEADER_WORDS = 10_000
MAX_HEADER_LINES = 50_000
MAX_HEADER_LENGTH = 512 << 10
_WORD = re.compile(r"""(?:[^ \t\v\f\r"'\\#]++|\\.?|"(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+')++""")
_QUOTING = re.compile(r"""\\(.?)|"((?:[^"\\]++|\\.)*+)"|'((?:[^'\\]++|\\.)*+)'""")
_DIRECTIVE = re.compile(r"#SBATCH|#SLURM(?=\s+-)")
_NEARLY = r"(?!#SBATCH)[^#\w]*(?:#(?i:!?sbatch|sbtach|sbacth|sbath|sbatc|batch)|SBATCH)\s+-"
_ODD_SPACE = re.compile("[\u00a0\u2000-\u200d\u202f\u2060\u3000\ufeff]")
_CURLY_QUOTE = re.compile("(?:^|=)[\u2018\u2019\u201c\u201d\u201e]")


class Header(NamedTuple):
    """The options in a script, and warnings about lines that look like options and are none."""

    given: list[Given]
    warnings: list[str]


def read_file(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return read_stream(file)
    except OSError as error:
        raise UsageError(f"Unable to open file {path}: {error.strerror}") from None


def read_stream(stream: IO[bytes]) -> bytes:
    if len(script := stream.read(MAX_SCRIPT_BYTES + 1)) > MAX_SCRIPT_BYTES:
        raise UsageError(
            f"a batch script may have at most {MAX_SCRIPT_BYTES >> 20} MiB. Keep data in files."
        )
    return script


def check(script: bytes) -> None:
    """Raise UsageError, with the line and the cure, for a script that Slurm refuses."""
    if not script.strip():
        raise UsageError("Batch script is empty! Name a script, or give a command with --wrap.")
    if script.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UsageError(
            "line 1: the script is saved as UTF-16, with a byte-order mark before #!. "
            "Save it as UTF-8, or run dos2unix on it."
        )
    if script.startswith(codecs.BOM_UTF8):
        raise UsageError(
            "line 1: the script begins with a byte-order mark (BOM), and not with #!. "
            "Save it as UTF-8 without BOM, or run dos2unix on it."
        )
    if (at := script.find(b"\0")) >= 0:
        raise UsageError(
            f"line {_line_at(script, at)}: the script has a NUL character. Save it as UTF-8 text. "
            "To run a program, use --wrap."
        )
    if not script.startswith(b"#!"):
        late = re.search(rb"^[ \t]*#![ \t]*/", script, re.MULTILINE)
        cure = "Add #!/bin/bash as its first line."
        if late:
            cure = f"Remove all that stands before the #! on line {_line_at(script, late.start())}."
        raise UsageError(
            "line 1: This does not look like a batch script. The first line must start with #! "
            f"(a shebang) and the path to an interpreter. {cure}"
        )
    if (at := script.find(b"\r\n")) >= 0:
        raise UsageError(
            f"line {_line_at(script, at)}: Batch script contains DOS line breaks (\\r\\n, CR LF). "
            "Save it with UNIX line breaks (LF), or run dos2unix on it."
        )
    if lone := re.search(rb"\A[^\r\n]*+\r|\r#SBATCH", script):
        raise UsageError(
            f"line {_line_at(script, lone.start())}: a line ends in CR, which is no line break. "
            "Save it with UNIX line breaks (LF), or run mac2unix on it."
        )


def parse_options(words: Sequence[str], places: Sequence[str] = ()) -> getopt.Parsed:
    """Parse `sbatch`'s command line, or the words of a header."""
    try:
        return getopt.parse(words, flags_of("sbatch"), permute=False, places=places)
    except UsageError as error:
        raise UsageError(str(error), 255) from None


def read_header(script: bytes) -> Header:
    """Check a script, and return the options on its `#SBATCH` lines before the first command."""
    check(script)
    lines = os.fsdecode(script).split("\n")
    is_command = (line.strip(" \t\v\f\r")[:1] not in ("", "#") for line in lines)
    end = next(compress(count(), is_command), len(lines))
    if end > MAX_HEADER_LINES or sum(map(len, lines[:end])) > MAX_HEADER_LENGTH:
        raise UsageError(
            f"a script may have {MAX_HEADER_LINES} lines, or {MAX_HEADER_LENGTH >> 10} KiB, "
            "before its first command. Move long comments below it."
        )
    words: list[str] = []
    places: list[str] = []
    for number, line in enumerate(lines[:end], 1):
        if directive := _DIRECTIVE.match(line):
            found = _words(line[directive.end() :], f"line {number}")
            words += found
            places += [f"line {number}"] * len(found)
            if len(words) > MAX_HEADER_WORDS:
                raise UsageError(
                    f"line {number}: a header may have {MAX_HEADER_WORDS} words at most."
                )
    parsed = parse_options(words, places)
    if parsed.words:
        raise UsageError(f"{places[-len(parsed.words)]}: {_stray_word(parsed.words[0])}", 255)
    warnings = chain(
        _lost_directives(lines, end),
        _swallowed_options(parsed.given),
        _misspelt_directives(lines[: end + 1], parsed),
    )
    return Header(parsed.given, list(islice(warnings, 20)))


def _words(text: str, place: str) -> list[str]:
    """Split a directive at white space. An unquoted `#` ends it, even inside a word."""
    words = []
    at = 0
    while at < len(text) and text[at] != "#":
        if match := _WORD.match(text, at):
            _check_typography(match[0], place)
            words.append(_QUOTING.sub(_unquoted, match[0]))
            at = match.end()
        elif text[at] in "\"'":
            raise UsageError(f"{place}: Unmatched `{text[at]}`. Close the quote, or remove it.")
        else:
            at += 1
    return words


def _unquoted(match: re.Match[str]) -> str:
    return match[1] or re.sub(r"\\(.)", r"\1", match[2] or match[3] or "")


def _check_typography(word: str, place: str) -> None:
    """Refuse what a word processor puts for a space or a quote. Slurm would misread it."""
    bare = _QUOTING.sub("_", word)
    if odd := _ODD_SPACE.search(bare):
        raise UsageError(
            f"{place}: {quoted(word)} has a no-break or invisible space (U+{ord(odd[0]):04X}). "
            "Type the line again with plain spaces."
        )
    if _CURLY_QUOTE.search(bare):
        raise UsageError(f'{place}: {quoted(word)} has a typographic quote. Use a plain " instead.')


def _lost_directives(lines: list[str], end: int) -> Iterator[str]:
    """Warn of directives after the first command, which is `lines[end]`."""
    lost = []
    closing = None  # the last line of a here-document, which may hold another job's script
    for number, line in enumerate(lines[end:], end + 1):
        if closing is not None:
            closing = None if line.strip() == closing else closing
        elif re.match(r"#SBATCH\s*[^\s#]", line):
            lost.append(number)
        elif opening := re.search(r"""(?<!<)<<-? ?["'\\]?([A-Za-z_]\w*)""", line):
            closing = opening[1]
    if lost:
        yield (
            f"#SBATCH on {_lines(lost)} is ignored, as in Slurm: directives end at the first "
            f"command, {quoted(lines[end])} on line {end + 1}. Move that below them."
        )


def _swallowed_options(given: list[Given]) -> Iterator[str]:
    for name, value, place in given:
        if name not in ("wrap", "comment") and re.match("--[a-z]{2}|-[a-zA-Z]$", value or ""):
            yield f"{place}: --{name} takes {quoted(value or '')} as its value. Give it one."


def _misspelt_directives(header: list[str], parsed: getopt.Parsed) -> Iterator[str]:
    """Warn of lines that look like directives, and that are read as comments."""

    def matching(pattern: str) -> list[int]:
        return [number for number, line in enumerate(header, 1) if re.match(pattern, line[:200])]

    # `# SBATCH` is how people turn a directive off, but a formatter does that to all of them.
    if nearly := sorted(matching(_NEARLY) + ([] if parsed.given else matching(r"# +SBATCH\s+-"))):
        yield (
            f"the option on {_lines(nearly)} is ignored, as in Slurm: a directive starts with "
            "#SBATCH, in capitals, in the first column."
        )
    if (foreign := matching(r"#(PBS|BSUB)\s+-")) and not parsed.has("ignore-pbs"):
        yield f"#PBS or #BSUB on {_lines(foreign)} is ignored. Write such options as #SBATCH lines."


def _lines(numbers: list[int]) -> str:
    listed = ", ".join(map(str, numbers[:10])) + (", ..." if numbers[10:] else "")
    return f"lines {listed}" if numbers[1:] else f"line {listed}"


def _stray_word(word: str) -> str:
    if word.lower() in ("hetjob", "packjob", ":"):
        return NO_HETEROGENEOUS_JOBS
    return (
        f"Invalid directive found in batch script: {quoted(word)} is no option. Quote a value that "
        "has spaces, put none around =, and start a comment with #."
    )


def _line_at(script: bytes, offset: int) -> int:
    return script.count(b"\n", 0, offset) + 1
