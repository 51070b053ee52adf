"""The rule for what a job inherits.

A worker's variables come from these sources, of which each wins over those before it:

1. shoal's defaults, such as OMP_NUM_THREADS
2. the submitter's variables, without those that a launcher set for the submitting process
3. the variables that the worker's node declares
4. `--env`
5. the variables by which shoal tells a worker who it is and which GPUs it has

`inheritable` is for the submitter, `layered` for the controller, and `on_node` for the node.
"""

import json
import os
import pwd
import re
import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from shoal.protocol import environment
from shoal.protocol.codec import decode

Variables = Mapping[str, str]

# Set by shoal in every worker, and in addition in every rank of a gang.
_OF_SHOAL = (
    environment.JOB_ID,
    environment.ARRAY_ID,
    environment.ARRAY_INDEX,
    environment.NODE,
    environment.NODE_ADDRESS,
    environment.WORKER,
    environment.RESTARTS,
    environment.GPUS,
    environment.MODE,
    environment.MIN_WORKERS,
    environment.MAX_WORKERS,
    environment.SECRET,
    environment.CONTACT_FILE,
    environment.SCRATCH,
    environment.SCRIPT,
    environment.INFO,
    environment.CERTIFICATE,
    environment.BATCH,
    environment.STEP_TASKS,
    environment.STEP_WORKERS,
    environment.REPLACED,
    environment.VISIBLE_GPUS,
)
_OF_TORCHRUN = (
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)"
    r"|TORCHELASTIC_(RESTART_COUNT|MAX_RESTARTS|RUN_ID|USE_AGENT_STORE|ERROR_FILE)"
)
# What `--no-local-rank` leaves out. Libraries take either to mean that torchrun started them.
LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "TORCHELASTIC_RUN_ID")

# These describe one launched process, so they mean nothing to another.
_OF_A_PROCESS = [
    *_OF_SHOAL,
    _OF_TORCHRUN,
    "TORCHELASTIC_SIGNALS_TO_HANDLE",  # torchrun sets it, and shoal does not
    # Lightning, DeepSpeed, accelerate and Horovod
    r"NODE_RANK|CROSS_(RANK|SIZE)|LOCAL_SIZE|FORK_LAUNCHED|HOROVOD_(LOCAL_|CROSS_)?(RANK|SIZE)",
    r"SLURM_(PROCID|LOCALID|NODEID|GTIDS|TASK_PID|STEP.*|SRUN_.*)",
    r"(OMPI|MV2)_COMM_WORLD_.*|OMPI_(UNIVERSE_SIZE|APP_CTX_NUM_PROCS|NUM_APP_CTX|FIRST_RANKS)",
    r"OMPI_(ARGV|COMMAND|FILE_LOCATION)|OMPI_MCA_(ess|orte|pmix|initial_wdir|num_procs).*",
    r"PMI_.*|PMIX_(?!MCA_).*|MPI_LOCAL(RANKID|NRANKS)|HYDI_.*|PALS_.*",
    r"RAY_(JOB_ID|RAYLET_PID|NODE_ID|JOB_CONFIG_JSON_ENV_VAR|CLIENT_MODE|LD_PRELOAD.*)",
]
# People also set these themselves. They count as a launcher's only beside a variable that
# shows that launcher, which is the key.
_UNDER_A_LAUNCHER = {
    r"SLURM_(JOB_?ID|PROCID)": r"SLURMD?_(?!CONF|JWT|CLUSTERS|TIME_FORMAT|TMPDIR).*",
    r"ACCELERATE_DYNAMO_BACKEND|FORK_LAUNCHED|LOCAL_RANK": (
        r"(ACCELERATE_(?!LOG_LEVEL)|FSDP_|MEGATRON_LM_|PARALLELISM_CONFIG_).*"
    ),
    r"RAY_RAYLET_PID": r"OMP_NUM_THREADS|PYTHONBREAKPOINT|SPT_NOENV",
}
_TORCHRUN_DEFAULTS = {"OMP_NUM_THREADS": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
# Without these, programs use a directory in HOME or /tmp.
_OPTIONAL_DIRECTORIES = ("TMPDIR", "XDG_CACHE_HOME", "XDG_RUNTIME_DIR")

_umask_lock = threading.Lock()


def inheritable(submitter: Variables) -> dict[str, str]:
    """Return a process's variables without those that a launcher set for it.

    What an outer shoal job replaced gets its earlier value back, unless it has been set again.
    """
    variables = dict(submitter)
    for name, (earlier, given) in _replaced(submitter).items():
        if variables.get(name) == given:
            del variables[name]
            variables |= {} if earlier is None else {name: earlier}
    is_own_gang = environment.MODE in variables and (
        variables.get("TORCHELASTIC_RUN_ID") == variables.get(environment.JOB_ID)
    )
    if "TORCHELASTIC_RUN_ID" in variables and not is_own_gang:
        variables = {k: v for k, v in variables.items() if _TORCHRUN_DEFAULTS.get(k) != v}
    patterns = [*_OF_A_PROCESS, environment.NODE_VARIABLES, environment.CGROUP]
    # shoal's own LOCAL_RANK is no sign of accelerate.
    signs = "\n".join(variables.keys() - ({"LOCAL_RANK"} if is_own_gang else set()))
    for sign, pattern in _UNDER_A_LAUNCHER.items():
        if re.search(f"^({sign})$", signs, re.MULTILINE):
            patterns.append(pattern)
    is_launchers = re.compile("|".join(patterns)).fullmatch
    return {name: value for name, value in variables.items() if not is_launchers(name)}


def current_umask() -> int:
    """Return this process's umask.

    Where the kernel does not show it, it is read by setting it, which other threads may notice.
    """
    with suppress(OSError):
        if shown := re.search(rb"^Umask:\s*(\d+)", Path("/proc/self/status").read_bytes(), re.M):
            return int(shown[1], 8)
    with _umask_lock:
        os.umask(umask := os.umask(0o077))
    return umask


def is_set_by_shoal(name: str, *, in_gang: bool) -> bool:
    """Return whether shoal gives workers this variable whatever a job or a node says."""
    return name in _OF_SHOAL or (in_gang and re.fullmatch(_OF_TORCHRUN, name) is not None)


def layered(
    defaults: Variables, job: Variables, explicit: Collection[str], node: Variables
) -> dict[str, str]:
    """Return a job's variables over shoal's defaults, and under those of a node's config.

    `explicit` names the job's variables that `--env` gave, which the node cannot change.
    """
    added = {name: value for name, value in defaults.items() if name not in job}
    return overridden(job, added | {k: v for k, v in node.items() if k not in explicit})


def on_node(variables: Variables, fixed: Collection[str], spare_home: Path) -> dict[str, str]:
    """Return a worker's variables with what only its node knows. Those in `fixed` stay.

    The node passes on its own variables that SHOAL_NODE_VARIABLES names. A HOME that its account
    cannot write gives way to the account's own, or else to `spare_home`.
    """
    declared = {
        name: os.environ[name]
        for name in os.environ.get(environment.NODE_VARIABLES, "").replace(",", " ").split()
        if name in os.environ and name not in fixed and not is_set_by_shoal(name, in_gang=True)
    }
    fixed = {*fixed, *declared}
    home = variables.get("HOME", "")
    if "HOME" not in fixed and not _is_writable(home):
        declared["HOME"] = _own_home(spare_home)
        # Python would lose sight of what the submitter installed with `pip install --user`.
        if home and "PYTHONUSERBASE" not in {*variables, *fixed}:
            declared["PYTHONUSERBASE"] = os.path.join(home, ".local")
    return {
        name: value
        for name, value in overridden(variables, declared).items()
        if name not in _OPTIONAL_DIRECTORIES or name in fixed or _can_be_made(value)
    }


def overridden(variables: Variables, changes: Variables) -> dict[str, str]:
    """Return `variables` with `changes`, and with a record by which `inheritable` undoes those."""
    replaced = _replaced(variables)
    for name, value in changes.items():
        replaced[name] = (replaced[name][0] if name in replaced else variables.get(name), value)
    return {**variables, **changes, environment.REPLACED: json.dumps(replaced)}


def _replaced(variables: Variables) -> dict[str, tuple[str | None, str]]:
    """Return the earlier and the given value of each variable that `overridden` has set."""
    try:
        record = variables.get(environment.REPLACED, "{}")
        return decode(record, dict[str, tuple[str | None, str]])
    except ValueError:
        return {}


def _own_home(spare: Path) -> str:
    homes = [os.environ.get("HOME", "")]
    with suppress(KeyError):  # a container's account may have no entry
        homes.append(pwd.getpwuid(os.getuid()).pw_dir)
    if home := next(filter(_is_writable, homes), None):
        return home
    spare.mkdir(exist_ok=True)
    return str(spare)


def _is_writable(directory: str) -> bool:
    return os.path.isdir(directory) and os.access(directory, os.W_OK | os.X_OK)


def _can_be_made(directory: str) -> bool:
    """Return whether a directory can be written, or created. A relative one is not checked."""
    if not os.path.isabs(directory):
        return True
    nearest = next(filter(os.path.exists, [Path(directory), *Path(directory).parents]))
    return _is_writable(str(nearest))
