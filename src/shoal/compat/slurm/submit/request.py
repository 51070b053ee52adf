"""The request that a job's options make, checked as far as it can be without a cluster."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec import Struct

from shoal.compat.slurm.messages import UsageError, quoted
from shoal.compat.slurm.submit.dependencies import parse_dependency
from shoal.compat.slurm.submit.exports import Export, parse_export
from shoal.compat.slurm.submit.options import Treatment, options_of
from shoal.compat.slurm.syntax import values
from shoal.compat.slurm.syntax.getopt import Given, dash_hint
from shoal.compat.slurm.syntax.values import Gpus, Signal
from shoal.errors import InvalidArgument

# A job may have one option of each group. One that is typed wins over one from a variable.
_EXCLUSIVE = (
    ("mem", "mem-per-cpu", "mem-per-gpu"),
    ("cpus-per-task", "cpus-per-gpu"),
    ("ntasks-per-gpu", "ntasks-per-node"),
    ("ntasks-per-gpu", "gpus-per-task"),
)


class Request(Struct, frozen=True, kw_only=True):
    """A job's options, parsed. A field is None if its option was not given. Sizes are bytes."""

    values: dict[str, str | None] = {}  # every option's last value as it was typed, by long name
    notices: tuple[str, ...] = ()  # about options that are ignored
    nodes: tuple[int, int] | None = None  # the least and the most
    ntasks: int | None = None
    ntasks_per_node: int | None = None
    ntasks_per_gpu: int | None = None
    cpus_per_task: int | None = None
    cpus_per_gpu: int | None = None
    mincpus: int | None = None
    mem: int | None = None  # 0 asks for all
    mem_per_cpu: int | None = None
    mem_per_gpu: int | None = None
    gpus: int | None = None
    gpus_per_node: int | None = None  # by --gres too
    gpus_per_task: int | None = None
    gpu_types: tuple[str, ...] = ()
    time: int | None = None  # in seconds; also None for no limit
    array: str | None = None
    begin: float | None = None
    signal: Signal | None = None
    dependency: dict[str, Any] | None = None  # fields of JobSpec
    export: Export = Export()
    open_mode: str | None = None  # "append" or "truncate"
    kill_on_invalid_dep: str | None = None  # "yes" or "no"

    @property
    def wants_all_memory(self) -> bool:
        return 0 in (self.mem, self.mem_per_cpu, self.mem_per_gpu)

    def has(self, option: str) -> bool:
        return option in self.values

    def text(self, option: str) -> str:
        """Return an option's value as it was typed, or "" if there is none."""
        return self.values.get(option) or ""


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        for choice in choices:
            if choice[0] == text[:1].lower():  # Slurm reads only the first letter
                return choice
        raise UsageError(f"{quoted(text)} is not {' or '.join(choices)}.")

    return parse


_PARSERS: dict[str, Callable[[str], Any]] = {
    "nodes": values.parse_nodes,
    **dict.fromkeys(["ntasks", "ntasks-per-node", "ntasks-per-gpu"], values.parse_count),
    **dict.fromkeys(["cpus-per-task", "cpus-per-gpu"], values.parse_count),
    "mincpus": lambda text: values.parse_count(text, 0),
    **dict.fromkeys(["mem", "mem-per-cpu", "mem-per-gpu"], values.parse_memory),
    **dict.fromkeys(["gpus", "gpus-per-node", "gpus-per-task"], values.parse_gpus),
    "gres": values.parse_gres,
    "time": values.parse_time,
    "array": values.parse_array,
    "begin": values.parse_begin,
    "signal": values.parse_signal_option,
    "dependency": parse_dependency,
    "export": parse_export,
    "open-mode": _one_of("append", "truncate"),
    "kill-on-invalid-dep": _one_of("yes", "no"),
}
# Slurm reads these only once it has them all, so a bad value that is overridden does no harm.
_READ_LAST = ("array", "dependency", "gres", "gpus", "gpus-per-node", "gpus-per-task")


def read_request(command: str, given: Iterable[Given]) -> Request:
    """Return the request of `sbatch`, `srun` or `salloc`. Of repeated options the last wins."""
    last: dict[str, Given] = {}
    for each in given:
        if each.name in _PARSERS and each.name not in _READ_LAST:
            _parsed(each)
        last.pop({"requeue": "no-requeue", "no-requeue": "requeue"}.get(each.name, ""), None)
        last[each.name] = each
    for group in _EXCLUSIVE:
        _keep_one(last, group)
    notices = _notices(command, list(last.values()))
    fields = {name.replace("-", "_"): _parsed(last[name]) for name in last if name in _PARSERS}
    fields |= _gpu_fields(fields, notices)
    if (sharing := last.get("exclusive")) and sharing.value in ("user", "mcs", "topo"):
        notices.append(f"--exclusive={sharing.value} is ignored: the job may share its nodes.")
        del last["exclusive"]
    typed = {name: each.value for name, each in last.items()}
    return Request(values=typed, notices=tuple(notices), **fields)


def _parsed(option: Given) -> Any:
    try:
        return _PARSERS[option.name](option.value or "")
    except InvalidArgument as error:
        cause = f"{error}{dash_hint(option.value or '')}"
        # Slurm exits with 255 while it parses, and with 1 for what it checks afterwards.
        code = 1 if option.name in (*_READ_LAST, "cpus-per-task") else 255
        message = f"{_at(option)}Invalid --{option.name} specification: {cause}"
        raise UsageError(message, code) from None


def _keep_one(last: dict[str, Given], group: Sequence[str]) -> None:
    present = [last[name] for name in group if name in last]
    typed = [each for each in present if not each.place.isupper()]  # a variable's name is upper
    if len(kept := typed or present) > 1:
        names = " and ".join(f"--{e.name} ({e.place or 'the command line'})" for e in kept)
        raise UsageError(f"{names} are mutually exclusive. Keep one.")
    for each in present:
        if each not in kept:
            del last[each.name]


def _notices(command: str, given: list[Given]) -> list[str]:
    """Return one notice for each reason to ignore options. Raises for one that is refused."""
    known = options_of(command)
    ignored: dict[str, list[str]] = {}
    for each in given:
        option = known[each.name]
        if option.treatment is Treatment.REFUSED:
            raise UsageError(f"{_at(each)}--{each.name} is not supported: {option.reason}.")
        is_off = each.name == "mail-type" and (each.value or "").upper() == "NONE"
        if option.treatment is Treatment.IGNORED and not is_off:
            ignored.setdefault(option.reason, []).append(f"--{each.name}")
    return [
        f"{' and '.join(names)} {'are' if names[1:] else 'is'} ignored: {reason}."
        for reason, names in ignored.items()
    ]


def _gpu_fields(fields: dict[str, Any], notices: list[str]) -> dict[str, Any]:
    """Take the GPU options out of `fields`, and return their counts and types."""
    names = ("gpus", "gpus_per_node", "gpus_per_task")
    asked: dict[str, Gpus] = {name: fields.pop(name) for name in names if name in fields}
    gres, others = fields.pop("gres", (Gpus(0), []))
    if others:
        notices.append(
            f"--gres={','.join(others)} is ignored: shoal counts only CPUs, memory and GPUs."
        )
    if gres.number:
        if asked.get("gpus_per_node", gres).number not in (0, gres.number):
            notices.append("--gpus-per-node is ignored, since --gres gives another number.")
        asked["gpus_per_node"] = gres
    types = dict.fromkeys(kind for each in asked.values() if each.number for kind in each.types)
    return {name: each.number or None for name, each in asked.items()} | {"gpu_types": (*types,)}


def _at(option: Given) -> str:
    return f"{option.place}: " if option.place else ""
