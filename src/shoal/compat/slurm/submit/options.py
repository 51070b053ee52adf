"""The table of the options of `sbatch`, `srun` and `salloc`, with what becomes of each."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from shoal.compat.slurm.syntax.getopt import Flag, Given, flags


class Treatment(StrEnum):
    """What a command does with an option."""

    HONOURED = "honoured"
    MAPPED = "mapped"  # honoured if the cluster has that name, and else ignored with a notice
    IGNORED = "ignored"  # with a notice
    SILENT = "silent"  # ignored, and it changes neither resources nor results
    REFUSED = "refused"


class Option(NamedTuple):
    """An option, the commands that have it, and the reason if it is ignored or refused."""

    flag: Flag
    commands: tuple[str, ...]
    treatment: Treatment
    reason: str


_ALL = "sbatch srun salloc"


def _rows(treatment: Treatment, commands: str, specs: str, reason: str = "") -> list[Option]:
    return [Option(flag, tuple(commands.split()), treatment, reason) for flag in flags(specs)]


def _honoured(commands: str, specs: str) -> list[Option]:
    return _rows(Treatment.HONOURED, commands, specs)


def _ignored(commands: str, specs: str, reason: str) -> list[Option]:
    return _rows(Treatment.IGNORED, commands, specs, reason)


def _refused(commands: str, specs: str, reason: str) -> list[Option]:
    return _rows(Treatment.REFUSED, commands, specs, reason)


_OWN_CPUS = "each task has CPUs of its own"
_NO_BINDING = "shoal counts CPUs, and does not bind tasks to sockets, cores or threads"

OPTIONS = (
    *_honoured(
        _ALL,
        """t,time= N,nodes= n,ntasks= ntasks-per-node|tasks-per-node= ntasks-per-gpu=
        c,cpus-per-task= cpus-per-gpu= mincpus= mem= mem-per-cpu= mem-per-gpu= gres= G,gpus=
        gpus-per-node= gpus-per-task= gpu-bind= exclusive=? J,job-name= D,chdir|workdir=
        d,dependency= b,begin= H,hold signal= comment= Q,quiet h,help usage V,version""",
    ),
    *_honoured("sbatch srun", "o,output= e,error= i,input= open-mode= export="),
    *_honoured(
        "sbatch",
        """a,array= export-file= requeue no-requeue kill-on-invalid-dep= parsable test-only W,wait
        wrap=""",
    ),
    *_honoured(
        "srun",
        """l,label u,unbuffered K,kill-on-bad-exit=? W,wait= pty exact overlap whole jobid= mpi=
        r,relative= E,preserve-env quit-on-interrupt X,disable-status m,distribution=
        O,overcommit""",
    ),
    *_honoured("srun salloc", "I,immediate=?"),
    *_honoured("salloc", "no-shell"),
    *_rows(
        Treatment.MAPPED,
        _ALL,
        "p,partition= A,account= q,qos= C,constraint= w,nodelist= F,nodefile= x,exclude=",
    ),
    *_rows(Treatment.SILENT, _ALL, "wckey= v,verbose extra= use-min-nodes"),
    *_rows(Treatment.SILENT, "sbatch salloc", "wait-all-nodes="),
    *_rows(Treatment.SILENT, "sbatch", "ignore-pbs"),
    *_rows(Treatment.SILENT, "srun", "cpu-bind|cpu_bind= slurmd-debug= msg-timeout= T,threads="),
    *_rows(Treatment.SILENT, "salloc", "bell no-bell"),
    *_ignored(
        _ALL,
        "mail-type= mail-user=",
        "shoal sends no mail. An admin can set a [notify] command in the config",
    ),
    *_ignored(
        _ALL,
        """hint= threads-per-core= cores-per-socket= sockets-per-node= ntasks-per-core=
        ntasks-per-socket= B,extra-node-info= S,core-spec= thread-spec= mem-bind|mem_bind=
        gres-flags= tres-bind=""",
        _NO_BINDING,
    ),
    *_ignored("sbatch salloc", "m,distribution=", "give it to srun, which lays out the tasks"),
    *_ignored("sbatch salloc", "O,overcommit", _OWN_CPUS),
    *_ignored(_ALL, "s,oversubscribe", _OWN_CPUS),
    *_ignored(_ALL, "nice=? priority=", "use `shoal update JOB --priority N`"),
    *_ignored(_ALL, "reservation=", "shoal has no advance reservations"),
    *_ignored(_ALL, "M,clusters|cluster= cluster-constraint=", "there is one cluster"),
    *_ignored(_ALL, "tmp= L,licenses=", "shoal counts only CPUs, memory and GPUs"),
    *_ignored(_ALL, "time-min= deadline=", "the job waits until it can have all of its --time"),
    *_ignored(_ALL, "k,no-kill=?", "a job that loses a node stops on all of them"),
    *_ignored(
        _ALL,
        "contiguous spread-job switches= network= prefer= segment=",
        "shoal chooses nodes by their label and their free resources",
    ),
    *_ignored(
        _ALL,
        "cpu-freq= gpu-freq= power= reboot delay-boot= mcs-label=",
        "shoal leaves the machines' settings alone",
    ),
    *_ignored(_ALL, "acctg-freq= profile=", "shoal does not profile jobs"),
    *_ignored("sbatch srun", "propagate=?", "a job has the resource limits of its node"),
    *_ignored("sbatch", "get-user-env=?", "use `#!/bin/bash -l` for a login environment"),
    *_ignored("sbatch", "batch=", "the script runs on the job's first node"),
    *_ignored("salloc", "K,kill-command=?", "the command is left to end by itself"),
    *_refused(
        _ALL,
        """container= container-id= container-image= container-mounts= container-name=
        container-workdir= container-env= container-writable container-mount-home
        no-container-mount-home container-remap-root no-container-remap-root image= module=
        volume=""",
        "the wrong software would run. Start the container in the script, as with `apptainer exec`",
    ),
    *_refused(_ALL, "gpus-per-socket=", "shoal does not count sockets. Use --gpus-per-node"),
    *_refused(
        _ALL,
        "tres-per-task= ntasks-per-tres=",
        "use --cpus-per-task, --gpus-per-task or --ntasks-per-gpu",
    ),
    *_refused(_ALL, "uid= gid=", "a job belongs to the user of the token that submits it"),
    *_refused(_ALL, "bb= bbf=", "shoal has no burst buffers. Copy the files in the script"),
    *_refused("srun salloc", "x11=?", "shoal does not forward X11"),
    *_refused("srun", "het-group=", "shoal has no heterogeneous jobs"),
    *_refused("srun", "multi-prog", "choose the program by $SLURM_PROCID in a script"),
    *_refused("srun", "bcast=?", "put the program where every node can read it"),
    *_refused(
        "srun", "prolog= epilog= task-prolog= task-epilog=", "run it in a script with the task"
    ),
    *_refused("srun", "test-only", "use `sbatch --test-only`"),
)

# The options that variables set, as in SBATCH_TIMELIMIT, and each variable's name after the prefix.
_VARIABLES = {
    name: name.upper().replace("-", "_")
    for name in """account partition qos constraint reservation job-name gres gpus gpus-per-node
    gpus-per-task gpu-bind cpus-per-gpu mem-per-cpu mem-per-gpu exclusive signal output error input
    open-mode export requeue no-requeue wait clusters container distribution hint overcommit
    ignore-pbs threads-per-core""".split()  # noqa: SIM905
} | {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "array": "ARRAY_INX"}
_PREFIXES = {"sbatch": "SBATCH_", "salloc": "SALLOC_", "srun": "SLURM_"}


def options_of(command: str) -> dict[str, Option]:
    """Return the options of `sbatch`, `srun` or `salloc` by their long names."""
    return {option.flag.name: option for option in OPTIONS if command in option.commands}


def flags_of(command: str) -> list[Flag]:
    return [option.flag for option in options_of(command).values()]


def from_environment(command: str, variables: Mapping[str, str]) -> list[Given]:
    """Return the options that variables such as SBATCH_PARTITION give a new job."""
    given = []
    for name, option in options_of(command).items():
        variable = _PREFIXES[command] + _VARIABLES.get(name, "")
        if name not in _VARIABLES or (value := variables.get(variable)) is None:
            continue
        if option.flag.takes_value and (value or option.flag.is_value_optional):
            given.append(Given(name, value or None, variable))
        elif not option.flag.takes_value and value.lower() not in ("0", "no", "false"):
            given.append(Given(name, None, variable))
    return given


def help_of(command: str, usage: str) -> str:
    """Return the text of `--help`: the usage, and the options by what becomes of them."""
    from textwrap import fill

    headings = {
        Treatment.HONOURED: "Honoured",
        Treatment.MAPPED: "Honoured where the cluster has the name, and else ignored with a notice",
        Treatment.IGNORED: "Ignored with a notice",
        Treatment.SILENT: "Ignored",
        Treatment.REFUSED: "Refused",
    }
    parts = [f"Usage: {usage}", f"This is shoal's {command}. Its options mean what Slurm's do."]
    for treatment, heading in headings.items():
        names = ", ".join(
            f"-{flag.short}/--{flag.name}" if flag.short else f"--{flag.name}"
            for flag, _, its_treatment, _ in options_of(command).values()
            if its_treatment is treatment
        )
        text = fill(names, 80, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
        parts.append(f"{heading}:\n{text}")
    return "\n\n".join(parts)
