"""`#SHOAL` lines, which give a batch script flags of `shoal submit`. To Slurm they are comments.

With `-n MIN:MAX` the job is elastic: each worker is as large as one task, and runs the script.
"""

import os
import re
import shlex
from typing import Any

from msgspec.structs import replace

from shoal.compat.slurm import messages
from shoal.compat.slurm.batch.details import Details
from shoal.compat.slurm.messages import UsageError, quoted
from shoal.compat.slurm.syntax import getopt
from shoal.compat.slurm.syntax.values import MIB
from shoal.errors import InvalidArgument
from shoal.records.batch import SignalTarget
from shoal.records.jobs import JobSpec, Mode
from shoal.resources import Resources
from shoal.submit.options import JOB_OPTIONS
from shoal.submit.submission import ELASTIC_RESTARTS

_DIRECTIVE = re.compile(r"#SHOAL(?![\w:])")
_LONGEST_LINE = 4096
_OF_ANY_JOB = ("grace", "on_time_limit", "notice_signal", "priority", "queue", "node_label")
_OF_AN_ELASTIC_JOB = ("workers", "cpus", "memory", "gpus", "max_restarts", "resume")
_OPTIONS = {
    option.flags[-1].removeprefix("--"): option
    for option in JOB_OPTIONS
    if option.name in _OF_ANY_JOB + _OF_AN_ELASTIC_JOB
}
_FLAGS = [
    getopt.Flag(name, (option.short_flag or "-")[1:], takes_value=True)
    for name, option in _OPTIONS.items()
]


def apply(script: bytes, spec: JobSpec) -> JobSpec:
    """Return a batch job as its script's `#SHOAL` lines change it."""
    return _changed(spec, _read(script))


def options_of(script: bytes) -> list[str]:
    """Return the options that a script's `#SHOAL` lines set, having tried them on a job."""
    asked, notes = _read(script), Details(tasks=(1,)).to_annotations()
    _changed(JobSpec(command=("true",), is_batch=True, annotations=notes), asked)
    return list(asked)


def _read(script: bytes) -> dict[str, Any]:
    """Return the parsed values on a script's `#SHOAL` lines, by the names of shoal's options."""
    found: dict[str, Any] = {}
    is_header = True
    for number, line in enumerate(os.fsdecode(script).split("\n") if b"#SHOAL" in script else ()):
        is_header = is_header and line.strip()[:1] in ("", "#")
        if not _DIRECTIVE.match(line.lstrip()):
            continue
        if not (is_header and line.startswith("#")):
            messages.warn(
                f"line {number + 1} is ignored: #SHOAL must start in the first column, above the "
                "first command."
            )
            continue
        try:
            found |= _values(line.removeprefix("#SHOAL"))
        except (InvalidArgument, ValueError) as error:
            raise UsageError(f"line {number + 1}: #SHOAL: {error}") from None
    if "workers" not in found and (stray := [name for name in _OF_AN_ELASTIC_JOB if name in found]):
        raise UsageError(
            f"#SHOAL --{stray[0].replace('_', '-')} is for an elastic job. Add -n MIN:MAX to it."
        )
    return found


def _changed(spec: JobSpec, asked: dict[str, Any]) -> JobSpec:
    changes = {name: asked[name] for name in _OF_ANY_JOB if name in asked}
    if "workers" in asked:
        changes |= _as_elastic(spec, asked)
    try:
        return spec.changed(changes)
    except InvalidArgument as error:
        raise UsageError(f"#SHOAL: {error}") from None


def _values(text: str) -> dict[str, Any]:
    if len(text) > _LONGEST_LINE:
        raise InvalidArgument(f"the line may have at most {_LONGEST_LINE} characters.")
    try:
        parsed = getopt.parse(shlex.split(text, comments=True), _FLAGS)
        if parsed.words:
            raise UsageError(f"{quoted(parsed.words[0])} is no option")
    except UsageError as error:
        known = ", ".join(option.flags[0] for option in _OPTIONS.values())
        raise UsageError(f"{str(error).rstrip('.')}. It takes {known}.") from None
    values = {}
    for name, value, _ in parsed.given:
        option = _OPTIONS[name]
        try:
            typed = option.flag_type(value)
        except ValueError:
            raise UsageError(f"--{name} takes a number, not {quoted(value or '')}.") from None
        values[option.name] = option.parse(typed)
    if "workers" in values and not values["workers"][2]:
        raise UsageError("-n takes a range, as in -n 2:8. For a fixed size, use #SBATCH --ntasks.")
    return values


def _as_elastic(spec: JobSpec, asked: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that make a batch job elastic."""
    if spec.whole_nodes or spec.required_nodes:
        raise UsageError(
            "#SHOAL -n makes the job elastic, and its workers go wherever there is room. "
            "Leave out --exclusive and --nodelist."
        )
    details, node = Details.of(spec.annotations), spec.resources
    # More tasks than GPUs usually means cores for one process, which needs all of them.
    tasks = 1 if node.gpus % details.tasks[0] else details.tasks[0]
    each = Resources.of(
        asked.get("cpus", node.cpus / tasks),
        asked.get("memory", node.memory // tasks),
        asked.get("gpus", node.gpus // tasks),
    )
    of_worker = dict.fromkeys(["SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE"], 1) | {
        "SLURM_CPUS_PER_TASK": max(1, int(each.cpus)),
        "SLURM_MEM_PER_NODE": each.memory // MIB,
        **dict.fromkeys(["SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK"], each.gpus),
    }
    variables = {name: str(of_worker.get(name, value)) for name, value in details.variables.items()}
    details = replace(details, tasks=(), cpus_per_task=max(1, int(each.cpus)), variables=variables)
    warning = spec.limit_signal
    if warning and warning.target is SignalTarget.STEPS:  # its `srun` makes no step
        warning = replace(warning, target=SignalTarget.MAIN)
    return {
        "is_batch": False,
        "mode": Mode.ELASTIC,
        "min_workers": asked["workers"][0],
        "max_workers": asked["workers"][1],
        "nodes": None,
        "resources": each,
        "max_restarts": asked.get("max_restarts", ELASTIC_RESTARTS),
        "resume": asked.get("resume"),
        "limit_signal": warning,
        "annotations": spec.annotations | details.to_annotations(),
    }
