"""The bash command that a DistributedShell container runs."""

import os
import shlex
from pathlib import Path

from shoal.compat.dshell.flags import Flags, WrongUsage, whole_number
from shoal.errors import InvalidArgument
from shoal.util.units import format_size

# The script is passed as one argument, which Linux limits to less than 128 KiB.
_LONGEST_SCRIPT = 120 << 10
_UNLIMITED_RETRIES = 2**31 - 1
_NEVER, _ON_ANY_ERROR, _ON_LISTED_CODES = range(3)
_POLICY_NAMES = ["NEVER_RETRY", "RETRY_ON_ALL_ERRORS", "RETRY_ON_SPECIFIC_ERROR_CODES"]


def container_command(flags: Flags) -> tuple[list[str], int]:
    """Return the command that each container runs, and how many restarts shoal should allow it.

    The command is a bash wrapper that sets the container up and then runs the user's command.
    """
    line = _user_command(flags)
    policy, retries = _retry_policy(flags), flags.number("container_max_retries", 0)
    retries = _UNLIMITED_RETRIES if retries < 0 else min(retries, _UNLIMITED_RETRIES)
    pause = f"sleep {max(0, flags.number('container_retry_interval', 0)) / 1000:.3f}"
    steps = ["export YARN_SHELL_ID=$((SHOAL_WORKER + 1))"]
    if policy == _ON_ANY_ERROR and "container_retry_interval" in flags:
        steps.append(f'[ "$SHOAL_RESTARTS" = 0 ] || {pause}')
    scratch = _enter_scratch_directory(flags)
    codes = _error_codes(flags)
    # With a trap set, bash waits for the command after SIGTERM, so that it gets its grace period.
    trap_sigterm = "trap 'exit 143' TERM"
    if policy == _ON_LISTED_CODES and codes:
        # shoal's restarts ignore the exit code, so these retries run inside the worker.
        steps += [
            *scratch,
            trap_sigterm,
            f'for ((left = {retries}; ; left--)); do "$@"; code=$?',
            f"case $code in {codes}) ((left)) || exit $code;; *) exit $code;; esac",
            f"{pause}; done",
        ]
    else:
        steps += [*scratch, trap_sigterm, '"$@"'] if scratch else ['exec "$@"']
    wrapper = ["bash", "-c", "; ".join(steps), "dshell"]
    return [*wrapper, *line], retries if policy == _ON_ANY_ERROR else 0


def _user_command(flags: Flags) -> list[str]:
    """Return the bash invocation of `--shell_command` or `--shell_script`, with `--shell_args`.

    As in DistributedShell, the arguments are joined with spaces for bash to split again.
    """
    command, script = flags.text("shell_command"), flags.text("shell_script")
    if (command is None) == (script is None):
        raise WrongUsage("give one of --shell_command and --shell_script.")
    arguments = flags.all("shell_args")
    if script is None:
        if not (command and command.strip()):
            raise WrongUsage("--shell_command is empty. Give a command to run.")
        return ["bash", "-c", " ".join([command, *arguments])]
    runner = " ".join(['bash -c "$1" "$0"', *arguments])
    return ["bash", "-c", runner, script, _read_script(script)]


def _read_script(name: str) -> str:
    instead = "Run it from a shared directory, with --shell_command."
    try:
        with open(name, encoding="utf-8-sig") as file:
            script = file.read(_LONGEST_SCRIPT + 1)
    except OSError as error:
        raise InvalidArgument(f"cannot read --shell_script {name}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InvalidArgument(f"--shell_script {name} is not UTF-8 text. {instead}") from None
    if len(script.encode()) > _LONGEST_SCRIPT:
        limit = format_size(_LONGEST_SCRIPT)
        raise InvalidArgument(f"--shell_script {name} is above {limit}. {instead}")
    return script


def _enter_scratch_directory(flags: Flags) -> list[str]:
    """Return the bash steps that copy `--localize_files` to a temporary directory and enter it."""
    names = [name.strip() for name in (flags.text("localize_files") or "").split(",")]
    paths = [Path(name).absolute() for name in names if name]
    for path in paths:
        if not os.path.isfile(path):
            raise InvalidArgument(f"--localize_files names {path}, which is not a file.")
    if len({path.name for path in paths}) < len(paths):
        raise InvalidArgument("--localize_files names two files of the same name. Rename one.")
    if not paths:
        return []
    return [
        "scratch=$(mktemp -d) || exit",
        """trap 'rm -rf "$scratch"' EXIT""",
        f'cp {shlex.join(map(str, paths))} "$scratch" && cd "$scratch" || exit',
    ]


def _retry_policy(flags: Flags) -> int:
    name = (flags.text("container_retry_policy") or "").upper()
    if name in _POLICY_NAMES:
        return _POLICY_NAMES.index(name)
    policy = flags.number("container_retry_policy", _NEVER)
    if not _NEVER <= policy <= _ON_LISTED_CODES:
        raise InvalidArgument(f"--container_retry_policy is 0, 1 or 2, not {policy}.")
    return policy


def _error_codes(flags: Flags) -> str:
    """Return `--container_retry_error_codes` as a pattern for bash's `case`, such as `1|7`."""
    flag = "container_retry_error_codes"
    words = (flags.text(flag) or "").replace(",", " ").split()
    return "|".join(str(code) for word in words if (code := whole_number(flag, word)) > 0)
