"""The settings of one step, from `srun`'s options and the variables that give their defaults."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from shoal.compat.slurm.messages import UsageError, quoted
from shoal.compat.slurm.syntax import hostlists, values
from shoal.compat.slurm.syntax.getopt import Given
from shoal.errors import InvalidArgument

T = TypeVar("T")

# Of two variables for one option, the later wins.
_VARIABLES = {
    "SLURM_NPROCS": "ntasks",
    "SLURM_NTASKS": "ntasks",
    "SLURM_NNODES": "nodes",
    "SLURM_JOB_NUM_NODES": "nodes",
    "SLURM_NTASKS_PER_NODE": "ntasks-per-node",
    "SLURM_NTASKS_PER_GPU": "ntasks-per-gpu",
    "SLURM_CPUS_PER_TASK": "cpus-per-task",
    "SRUN_CPUS_PER_TASK": "cpus-per-task",
    "SLURM_GPUS_PER_TASK": "gpus-per-task",
    "SLURM_GPU_BIND": "gpu-bind",
    "SLURM_DISTRIBUTION": "distribution",
    "SLURM_EXPORT_ENV": "export",
    "SRUN_EXPORT_ENV": "export",
    "SLURM_OPEN_MODE": "open-mode",
    "SLURM_KILL_BAD_EXIT": "kill-on-bad-exit",
    "SLURM_WAIT": "wait",
    "SLURM_MPI_TYPE": "mpi",
    "SLURM_STDINMODE": "input",
    "SLURM_STDOUTMODE": "output",
    "SLURM_STDERRMODE": "error",
    "SLURM_LABELIO": "label",
    "SLURM_UNBUFFEREDIO": "unbuffered",
    "SLURM_OVERLAP": "overlap",
    "SLURM_EXACT": "exact",
    "SLURM_OVERCOMMIT": "overcommit",
    "SLURM_DISABLE_STATUS": "disable-status",
}
_DISTRIBUTION = re.compile(
    r"(?:\*|block|(cyclic)|plane=([1-9]\d{0,5}))(?::[\w*]*)*(?:,(?:no)?pack)?"
)


class Settings:
    """A step's options by their long names. The command line wins over variables."""

    def __init__(self, given: Iterable[Given], variables: Mapping[str, str]) -> None:
        inherited = (
            Given(name, variables[variable], variable)
            for variable, name in _VARIABLES.items()
            if variables.get(variable)
        )
        self.variables = variables
        self._given = {each.name: each for each in [*inherited, *given]}

    def is_typed(self, *names: str) -> bool:
        """Return whether one of these options is on the command line."""
        return any(name in self._given and not self._given[name].place for name in names)

    def is_on(self, name: str) -> bool:
        return name in self._given and self._given[name].value not in ("0", "no")

    def text(self, name: str) -> str:
        return self.get(name, str) or ""

    def count(self, name: str, least: int = 1) -> int | None:
        return self.get(name, lambda text: values.parse_count(text, least))

    def get(self, name: str, parse: Callable[[str], T]) -> T | None:
        """Return an option's parsed value, or None if it has none."""
        if (given := self._given.get(name)) is None or given.value is None:
            return None
        try:
            return parse(given.value)
        except InvalidArgument as error:
            source = given.place or f"--{name}"
            raise UsageError(f"Invalid {source} {quoted(given.value)}: {error}") from None

    def hosts(self, name: str) -> list[str]:
        """Return the hosts of an option, which holds a host list or the path of a file of them."""
        text = self.text(name)
        if text and (name == "nodefile" or "/" in text):
            text = re.sub("#.*", "", Path(text).read_text("utf-8-sig", "replace"))
        return hostlists.expand(text)

    @property
    def plane(self) -> int | None:
        """How many consecutive ranks a node gets in each turn, or None for all of its own."""
        return self.get("distribution", _parse_distribution)

    @property
    def appends(self) -> bool | None:
        return self.get("open-mode", _parse_open_mode)

    @property
    def patience(self) -> int | None:
        """The seconds of `--immediate`, or None to wait for as long as it takes."""
        seconds = self.count("immediate", 0)
        return (1 if seconds is None else seconds) if "immediate" in self._given else None


def _parse_distribution(text: str) -> int | None:
    if not (match := _DISTRIBUTION.fullmatch(text.lower())):
        raise InvalidArgument("give block, cyclic or plane=N.")
    return 1 if match[1] else int(match[2] or 0) or None


def _parse_open_mode(text: str) -> bool:
    if text[:1].lower() not in ("a", "t"):
        raise InvalidArgument("give append or truncate.")
    return text[0].lower() == "a"
