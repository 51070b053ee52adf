"""Translating DistributedShell's flags into the JobSpec of an independent job."""

import re
from collections.abc import Callable

from shoal.compat.dshell.command import container_command
from shoal.compat.dshell.flags import Flags, WrongUsage, misspelt_flag, whole_number
from shoal.errors import InvalidArgument
from shoal.records.jobs import JobSpec
from shoal.submit.submission import describe_job
from shoal.util.units import parse_size

_DEFAULT_TIMEOUT_MS = 600_000
_RESOURCES = {"memory-mb": "memory", "memory": "memory", "vcores": "cpus", "yarn.io/gpu": "gpus"}
_UNUSED_NUMBERS = (
    "shell_cmd_priority",
    "attempt_failures_validity_interval",
    "container_failures_validity_interval",
)


def job_from_flags(flags: Flags, warn: Callable[[str], None]) -> JobSpec:
    """Return the job that DistributedShell's flags describe, with one worker for each container.

    `warn` is called with a message for each flag that may not do what the user expects.
    """
    command, restarts = container_command(flags)
    containers = _count_containers(flags)
    # These flags have no effect, but bad values are refused, as in DistributedShell.
    for name in _UNUSED_NUMBERS:
        flags.number(name, 0)
    _requested_resources(flags, "master")
    sizes = _requested_resources(flags, "container")
    label = flags.text("node_label_expression")
    if label and re.search(r"[&|,]", label):
        raise InvalidArgument(f"--node_label_expression takes one label, not {label!r}.")
    _warn_of_surprises(flags, warn)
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


def timeout_from_flags(flags: Flags) -> float:
    """Return `--timeout` in seconds. Zero or less means that the job has no timeout."""
    return flags.number("timeout", _DEFAULT_TIMEOUT_MS) / 1000


def _count_containers(flags: Flags) -> int:
    count = flags.number("num_containers", 1)
    if (spec := flags.text("placement_spec")) is not None:
        # A constraint starts with a tag and a count, as zk(3) or zk=3, unless it is on attributes.
        tags = [re.match(r"\s*[\w-]+[(=](\d{1,9})\)?\s*(,|$)", part) for part in spec.split(":")]
        count = sum(int(tag[1]) for tag in tags if tag) if any(tags) else count
    if count < 1:
        raise WrongUsage(f"--num_containers must be 1 or more, not {count}.")
    return count


def _requested_resources(flags: Flags, role: str) -> dict[str, int]:
    """Return the cpus, memory (in bytes) and gpus given for a role: "master" or "container"."""
    sizes = {}
    for size, flag, unit in [
        ("memory", f"{role}_memory", 1 << 20),
        ("cpus", f"{role}_vcores", 1),
    ]:
        if (amount := flags.number(flag, -1)) != -1:
            sizes[size] = _above_zero(flag, amount) * unit
    flag = f"{role}_resources"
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


def _warn_of_surprises(flags: Flags, warn: Callable[[str], None]) -> None:
    if "placement_spec" in flags:
        warn("--placement_spec sets the number of containers, and its constraints have no effect")
    if "container_resource_profile" in flags:
        warn("--container_resource_profile has no effect. Give --container_resources")
    for word in flags.all("shell_args"):
        if meant := misspelt_flag(word, cutoff=0.9):
            warn(f"{word} is passed to the command, as one of --shell_args. Did you mean {meant}?")
