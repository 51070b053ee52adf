"""The reading of a command line for `squeue`, `sacct`, `sinfo` and `scontrol`."""

import os
import re
import time
from collections.abc import Iterator, Mapping

from shoal.compat.slurm import VERSION
from shoal.compat.slurm.messages import UsageError, quoted
from shoal.compat.slurm.syntax import getopt

_COMMON = "V,version help usage v,verbose M,clusters|cluster= local federation json yaml"


def read_options(
    argv: list[str], specs: str, usage: str, variables: Mapping[str, str] | None = None
) -> getopt.Parsed | None:
    """Parse a command line, or return None once it has answered `--help` or `--version`.

    `variables` names the option that each environment variable gives a default for.
    """
    known = getopt.flags(f"{_COMMON} {specs}")
    options = getopt.parse(argv, known)
    if options.has("version"):
        print(VERSION)
        return None
    if options.has("help") or options.has("usage"):
        print(usage.strip())
        return None
    for name in ("json", "yaml"):
        if options.has(name):
            raise UsageError(
                f"--{name} is not supported. Choose the fields with --format, or use "
                "`shoal jobs --json` or `shoal nodes --json`."
            )
    defaults = [
        getopt.Given(name, value, variable)
        for variable, name in (variables or {}).items()
        if (value := os.environ.get(variable)) and not options.has(name)
    ]
    return getopt.Parsed([*defaults, *options.given], options.words)


def refuse_words(words: list[str]) -> None:
    if words:
        raise UsageError(f"Unrecognized option: {quoted(words[0])}. --help lists the options.")


def listed(options: getopt.Parsed, name: str) -> list[str]:
    """Return the comma-separated words that every use of an option gave."""
    words = (word.strip() for value in options.every(name) for word in value.split(","))
    return [word for word in words if word]


def repeat(options: getopt.Parsed) -> Iterator[None]:
    """Yield once for each report: for ever with `--iterate`, and else once."""
    value = options.last("iterate")
    if value is not None and not re.fullmatch("[1-9][0-9]{0,7}", value):
        raise UsageError(f"--iterate takes a number of seconds, not {quoted(value)}.")
    yield
    while value:
        print(flush=True)
        time.sleep(int(value))
        yield
