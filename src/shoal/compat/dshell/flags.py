"""A parser for DistributedShell's command line, which Click and argparse cannot read.

A word is a flag only if it is a known name after one dash or two, so that `--shell_args -l -a`
passes both words on.
"""

import difflib
import re
from collections.abc import Iterable

from shoal.errors import InvalidArgument

USAGE = """\
Usage: shoal dshell (--shell_command LINE | --shell_script FILE) [FLAGS]

Run a shell command in N containers, as YARN's DistributedShell does. Flags take one dash or two.

  --shell_command LINE                 run by bash
  --shell_script FILE                  sent to the nodes and run by bash
  --shell_args A B ...                 appended to the command
  --shell_env K=V                      set a variable; repeat it for more
  --localize_files A,B                 run in a scratch directory with these files
  --num_containers N                   default 1; each has its own YARN_SHELL_ID, from 1
  --container_memory MB                default: no limit
  --container_vcores N                 default 1
  --container_resources LIST           as memory-mb=256,vcores=1,yarn.io/gpu=1
  --appname TEXT, --queue PATH, --priority N, --node_label_expression LABEL
  --timeout MS                         default 600000, waiting included; 0 for none
  --container_retry_policy 0|1|2       never, on any error, on the codes listed
  --container_retry_error_codes 1,2,3
  --container_max_retries N            default 0; -1 for no end
  --container_retry_interval MS
  --jar, --master_*                    accepted; there is no application master to start

Exit codes: 0 succeeded, 2 failed, killed or timed out, 255 wrong usage, 1 any other error."""

_SWITCHES = {
    *("help", "debug", "create", "keep_containers_across_application_attempts"),
    *("promote_opportunistic_after_start", "enforce_execution_type"),
}
_WITH_VALUE = {
    *("shell_command", "shell_script", "shell_args", "shell_env", "localize_files", "jar"),
    *("num_containers", "container_memory", "container_vcores", "container_resources"),
    *("appname", "queue", "priority", "node_label_expression", "timeout"),
    *("container_retry_policy", "container_retry_error_codes"),
    *("container_max_retries", "container_retry_interval"),
    *("master_memory", "master_vcores", "master_resources", "master_resource_profile"),
    *("placement_spec", "container_type", "container_resource_profile", "shell_cmd_priority"),
    *("application_tags", "attempt_failures_validity_interval"),
    *("container_failures_validity_interval", "log_properties", "rolling_log_pattern"),
    *("domain", "view_acls", "modify_acls", "flow_name", "flow_version", "flow_run_id"),
}
_KNOWN = _SWITCHES | _WITH_VALUE
_FLAG = re.compile(r"--?([\w-]+)(?:=(.*))?", re.DOTALL)


class WrongUsage(InvalidArgument):
    """A usage error, which DistributedShell answers with its usage text and exit code 255."""


class Flags:
    """A parsed DistributedShell command line: the values given for each flag, by its name."""

    def __init__(self, words: Iterable[str]) -> None:
        self._given: dict[str, list[str]] = {}
        waiting = None  # the flag that the next word belongs to
        for word in words:
            if flag := _as_flag(word, is_value_due=waiting is not None):
                self._check_has_value(waiting)
                name, value = flag
                self._given.setdefault(name, [])
                waiting = None if name in _SWITCHES else name
                if value is None or waiting is None:
                    continue
                word = value
            elif waiting is None:
                raise InvalidArgument(_stray_word_message(word))
            self._given[waiting].append(word)
            if waiting != "shell_args":
                waiting = None
        self._check_has_value(waiting)

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def all(self, name: str) -> list[str]:
        return self._given.get(name, [])

    def text(self, name: str) -> str | None:
        """Return a flag's value, or None. As in DistributedShell, the first of several counts."""
        return next(iter(self.all(name)), None)

    def number(self, name: str, default: int) -> int:
        text = self.text(name)
        return default if text is None else whole_number(name, text)

    def _check_has_value(self, name: str | None) -> None:
        if name is not None and not (name == "shell_args" and self._given[name]):
            raise InvalidArgument(f"--{name} needs a value. See shoal dshell --help.")


def whole_number(flag: str, text: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,18}", text.strip()):
        raise WrongUsage(f"--{flag} takes a whole number, not {text!r}.")
    return int(text)


def misspelt_flag(word: str, cutoff: float) -> str | None:
    """Return the known flag closest to `word`, if their similarity (0 to 1) reaches `cutoff`."""
    match = _FLAG.fullmatch(word)
    close = match and difflib.get_close_matches(match[1][:100], sorted(_KNOWN), 1, cutoff)
    return f"--{close[0]}" if close else None


def _as_flag(word: str, is_value_due: bool) -> tuple[str, str | None] | None:
    """Return the name and any `=value` if `word` is a flag, and otherwise None."""
    if match := _FLAG.fullmatch(word):
        name = match[1]
        # After --shell_args, --master_port is the command's own.
        if name in _KNOWN or (name.startswith("master_") and not is_value_due):
            return name, match[2]
    return None


def _stray_word_message(word: str) -> str:
    if not word.startswith("-"):
        return f"{word!r} belongs to no flag. Quote the command, or put this after --shell_args."
    meant = misspelt_flag(word, cutoff=0.6)
    return f"there is no flag {word}. " + (f"Did you mean {meant}?" if meant else "See --help.")
