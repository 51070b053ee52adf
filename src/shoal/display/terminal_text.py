"""A program's output as plain text, for places that are not a terminal."""

import re

# Terminal escape sequences. No match reaches past the next escape, so stripping them takes linear
# time, whereas rich's ANSI decoder takes quadratic time.
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\n]*\a?|[ -/]*[0-~])?")


def as_on_terminal(output: str) -> str:
    """Return output as a terminal would leave it, without colours or overwritten text."""
    lines = _ESCAPE.sub("", output).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)
