"""`shoal dshell`: YARN's DistributedShell, as an independent job."""

import re
import sys
import time

from shoal.cli.commands.run import attend
from shoal.cli.terminal import say
from shoal.compat.dshell.command import container_command
from shoal.compat.dshell.flags import USAGE, Flags, WrongUsage, misspelt_flag, whole_number
from shoal.errors import InvalidArgument, ShoalError
from shoal.records.jobs import JobSpec, JobState
from shoal.submit.submission import describe_job
from shoal.util.units import format_duration, parse_size

_SUCCEEDED, _OTHER_ERROR, _FAILED, _WRONG_USAGE = 0, 1, 2, 255
_DEFAULT_TIMEOUT_MS = 600_000
_RESOURCES = {"memory-mb": "memory", "memory": "memory", "vcores": "cpus", "yarn.io/gpu": "gpus"}
_UNUSED_NUMBERS = (
    "shell_cmd_priority",
    "attempt_failures_validity_interval",
    "container_failures_validity_interval",
)


def main(arguments: list[str]) -> int:
    """Return the exit code that DistributedShell's client would."""
    try:
        flags = Flags(["--help"] if arguments == ["-h"] else arguments)
        if "help" in flags:
            print(USAGE)
            return _SUCCEEDED
        state = _run(_job_from(flags), flags.number("timeout", _DEFAULT_TIMEOUT_MS) / 1000)
    except WrongUsage as error:
        print(USAGE, end="\n\n", file=sys.stderr)
        say(str(error))
        return _WRONG_USAGE
    except ShoalError as error:
        say(str(error))
        return _OTHER_ERROR
    return _SUCCEEDED if state is JobState.SUCCEEDED else _FAILED


def _run(spec: JobSpec, timeout: float) -> JobState:
    began = time.monotonic()
    state = attend(spec, timeout=timeout if timeout > 0 else None).state
    if state is JobState.CANCELLED and 0 < timeout <= time.monotonic() - began:
        say(f"it timed out after {format_duration(timeout)}. Raise --timeout, or give 0 for none.")
    return state


def _job_from(flags: Flags) -> JobSpec:
    command, restarts = container_command(flags)
    containers = _count_containers(flags)
    for name in _UNUSED_NUMBERS:
        flags.number(name, 0)
    _sizes(flags, "master")
    sizes = _sizes(flags, "container")
    label = flags.text("node_label_expression")
    if label and re.search(r"[&|,]", label):
        raise InvalidArgument(f"--node_label_expression takes one label, not {label!r}.")
    _warn_of_surprises(flags)
    variables = (setting.strip().partition("=") for setting in flags.all("shell_env"))
    return describe_job(
        command,
        workers=containers,
        mode="independent",
        cpus=sizes.get("cpus", 1),
        memory=sizes.get("memory", 0),
        gpus=sizes.get("gpus", 0),
        queue=flags.text("queue"),
        node_label=label and label.strip(),
        priority=flags.number("priority", 0),
        name=flags.text("appname") or "DistributedShell",
        env={name: value for name, _, value in variables},
        max_restarts=restarts,
    )


def _count_containers(flags: Flags) -> int:
    count = flags.number("num_containers", 1)
    if (spec := flags.text("placement_spec")) is not None:
        # Each part starts with a tag and its number, as zk(3) or zk=3. One on attributes has none.
        tags = [re.match(r"\s*[\w-]+[(=](\d{1,9})\)?\s*(,|$)", part) for part in spec.split(":")]
        count = sum(int(tag[1]) for tag in tags if tag) if any(tags) else count
    if count < 1:
        raise WrongUsage(f"--num_containers must be 1 or more, not {count}.")
    return count


def _sizes(flags: Flags, whose: str) -> dict[str, int]:
    """Those of cpus, memory (in bytes) and gpus that were given."""
    sizes = {}
    for size, flag, unit in [
        ("memory", f"{whose}_memory", 1 << 20),
        ("cpus", f"{whose}_vcores", 1),
    ]:
        if (amount := flags.number(flag, -1)) != -1:
            sizes[size] = _above_zero(flag, amount) * unit
    flag = f"{whose}_resources"
    for item in (flags.text(flag) or "").strip("[] ").split(","):
        name, equals, text = (part.strip() for part in item.partition("="))
        if not item.strip():
            continue
        if not equals:
            raise WrongUsage(f"--{flag} is a list like memory-mb=256,vcores=1, not {item!r}.")
        if (known := _RESOURCES.get(name)) is None:
            raise InvalidArgument(f"--{flag} knows memory-mb, vcores and yarn.io/gpu, not {name}.")
        if known == "memory" and re.fullmatch(r"\d+ ?[kKMGTP]i?", text):
            amount = parse_size(text)
        else:
            amount = whole_number(flag, text) << (20 if known == "memory" else 0)
        sizes[known] = amount if known == "gpus" else _above_zero(flag, amount)
    return sizes


def _above_zero(flag: str, amount: int) -> int:
    if amount < 1:
        raise InvalidArgument(f"--{flag} must be above 0. Leave it out for the default.")
    return amount


def _warn_of_surprises(flags: Flags) -> None:
    if "placement_spec" in flags:
        say("--placement_spec sets the number of containers, and its constraints have no effect")
    if "container_resource_profile" in flags:
        say("--container_resource_profile has no effect. Give --container_resources")
    for word in flags.all("shell_args"):
        if meant := misspelt_flag(word, cutoff=0.9):
            say(f"{word} is passed to the command, as one of --shell_args. Did you mean {meant}?")
