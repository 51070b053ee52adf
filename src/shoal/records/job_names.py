"""The default name of a job: the script or module that its command runs, behind any launchers.

Other users see the name, so an argument must never be taken for the script. Where a launcher has a
flag that leaves this in doubt, the job is named after the launcher.
"""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

_MAX_WORDS = 200
_NUMBER = re.compile(r"\d[\d:.,]*")
_ASSIGNMENT = re.compile(r"\w+=")
_SCRIPT = re.compile(r"(?:[\w./+-]*/)?\w[\w.+-]{0,80}\.(?:py|sh|bash|sbatch|slurm|R|jl)", re.ASCII)
_MODULE = re.compile(r"[A-Za-z_][\w.]{0,80}", re.ASCII)


class _Launcher(NamedTuple):
    """The command line of a program that runs another. Flags are patterns, with - for _."""

    switches: str = ""
    valued: str = ""  # the flags that take the next word
    module: str = ""  # the switches that make its target a module
    subcommand: str = ""
    # Whether any other flag may supply the program, as -c does, so that only arguments follow.
    is_interpreter: bool = False
    takes_assignments: bool = False


_TORCHRUN = _Launcher(
    "--standalone|--no-python|--run-path|--use-env",
    "--(nnodes|nproc-per-node|node-rank|rdzv-.+|(master|local)-addr|log-dir|role|start-method)",
    module="-m|--module",
)
_ACCELERATE = _Launcher(
    "--(cpu|multi-gpu|tpu|use-.+|no-python|debug|quiet|same-network)|-q",
    "--(config-file|mixed-precision|gpu-ids|main-process-ip|.+-backend|deepspeed-config-file)",
    module="-m|--module",
)
_LAUNCHERS = {
    "python": _Launcher(
        "-[bBdEiIOPqsSuvx]+|-[WX].+", "-[WX]", module="-[bBdEiIOPqsSuvx]*m", is_interpreter=True
    ),
    **dict.fromkeys(
        ["sh", "bash", "dash", "zsh"],
        _Launcher("-[aeluvx]+|--(login|norc|noprofile)", "-[aeluvx]*o", is_interpreter=True),
    ),
    "Rscript": _Launcher("--vanilla", is_interpreter=True),
    "julia": _Launcher("--(project|threads)=.*|--project", "-t|--threads", is_interpreter=True),
    "env": _Launcher("-i?", "-[uC]", is_interpreter=True, takes_assignments=True),
    **dict.fromkeys(["nohup", "nice", "time"], _Launcher("-[pv]")),
    **dict.fromkeys(["torchrun", "torch.distributed.run", "torch.distributed.launch"], _TORCHRUN),
    "accelerate": _ACCELERATE._replace(subcommand="launch"),
    "accelerate.commands.launch": _ACCELERATE,
    "deepspeed": _Launcher("--no-(python|local-rank)", "--(include|exclude|hostfile)", "--module"),
    **dict.fromkeys(["mpirun", "mpiexec"], _Launcher("--oversubscribe", "-x|--(bind-to|map-by)")),
    "uv": _Launcher(
        "--(frozen|locked|offline|isolated|active|script|quiet|all-extras|no-(sync|project|dev))|-q",
        "--(with|with-requirements|python|project|directory|extra|group|package|env-file)|-p",
        module="-m|--module",
        subcommand="run",
    ),
    **dict.fromkeys(["poetry", "pixi", "pdm", "pipenv"], _Launcher(subcommand="run")),
    **dict.fromkeys(
        ["conda", "mamba", "micromamba"],
        _Launcher("--no-capture-output|--live-stream", "-[np]|--name|--prefix", subcommand="run"),
    ),
}


class Program(NamedTuple):
    """A word of a command that names something to run."""

    word: str
    is_module: bool = False

    @property
    def name(self) -> str:
        return os.path.basename(self.word)

    @property
    def is_plain_script(self) -> bool:
        """Whether it has the form of a script's path or a module's name, and holds nothing else."""
        return bool((_MODULE if self.is_module else _SCRIPT).fullmatch(self.word))


def default_name(command: Sequence[str]) -> str:
    return programs_of(command)[-1].name


def programs_of(command: Sequence[str]) -> list[Program]:
    """Return a command's first word, then what that launches, and so on."""
    found = [Program(command[0])]
    words = list(reversed(command[1:_MAX_WORDS]))
    while launcher := _LAUNCHERS.get(re.sub(r"^python[\d.]*t?$", "python", found[-1].name)):
        if not (target := _take_target(launcher, words)) or not target.name:
            break
        found.append(target)
    return found


def _take_target(launcher: _Launcher, words: list[str]) -> Program | None:
    """Pop a launcher's own words off the stack `words`, and then its target, if that is certain."""
    if launcher.subcommand and (not words or words.pop() != launcher.subcommand):
        return None
    is_module = False
    while words:
        word = words.pop()
        if launcher.takes_assignments and _ASSIGNMENT.match(word):
            continue
        if not word.startswith("-"):
            return Program(word, is_module)
        flag, following = word.replace("_", "-"), words[-1] if words else ""
        if re.fullmatch(launcher.module, flag):
            is_module = True
        elif flag == "--" or re.fullmatch(launcher.switches, flag):
            continue
        elif re.fullmatch(launcher.valued, flag):
            del words[-1:]
        elif launcher.is_interpreter:
            return None
        elif "=" not in flag and not following.startswith("-"):
            if not _NUMBER.fullmatch(following):
                return None
            words.pop()
    return None
