"""The pattern of `--output`: a path with fields such as `{job}`."""

import re

from shoal.errors import InvalidArgument

MAX_PATTERN_LENGTH = 1024
_PART = re.compile(r"\{\{|\}\}|\{[^{}]*\}|[{}]")
_FIELD = re.compile(r"\{(job|name|index|worker)(?::0(\d)d?)?\}")


def check_pattern(pattern: str) -> None:
    """Raise InvalidArgument unless `pattern` names a file, with known fields only."""
    if len(pattern) > MAX_PATTERN_LENGTH or "\0" in pattern:
        raise InvalidArgument(f"--output takes up to {MAX_PATTERN_LENGTH} characters, and no NUL.")
    if pattern.rpartition("/")[2] in ("", ".", ".."):
        raise InvalidArgument(f"--output must name a file, as logs/{{job}}.txt, not {pattern!r}.")
    expand(pattern, job="1", name="x", index="0", worker="0")


def expand(pattern: str, **values: str) -> str:
    """Return `pattern` with its fields filled in. No value can add a folder, or leave one."""

    def fill(part: re.Match[str]) -> str:
        if part[0] in ("{{", "}}"):
            return part[0][0]
        if not (field := _FIELD.fullmatch(part[0])):
            raise InvalidArgument(
                f"--output has the unknown field {part[0]!r}. The fields are {{job}}, {{name}}, "
                "{index} and {worker}. Write a brace itself as {{ or }}."
            )
        value = re.sub(r"[/\0]", "_", values[field[1]])
        return (value if value.strip(".") else "_").zfill(int(field[2] or 0))

    return _PART.sub(fill, pattern)
