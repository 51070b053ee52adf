"""This worker's identity and its job's settings, read from the `SHOAL_*` environment variables."""

import atexit
import errno
import fcntl
import hashlib
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from shoal.collective import Endpoint, Listener
from shoal.errors import InvalidArgument
from shoal.protocol import environment
from shoal.records.jobs import Mode, WorkerId
from shoal.records.membership import Address
from shoal.util.notices import warn


@dataclass(frozen=True)
class WorkerEnvironment:
    """The identity, node and controller contact of one worker in a gang or elastic job."""

    worker: WorkerId
    mode: Mode
    min_workers: int
    max_workers: int
    node: str
    address: str
    secret: str
    contact_file: Path
    scratch: Path
    pid: int

    def next_number(self, what: str) -> int:
        """Return the next value, from 0, of the counter `what`.

        All of a worker's processes share it, so that `python a.py && python b.py` keeps counting.
        """
        counter = self.restored_scratch() / what
        with counter.open("ab") as file:
            # The count is the file's length, which needs no disk space.
            _counts[counter] = file.truncate(file.tell() + 1)
        return _counts[counter] - 1

    def restored_scratch(self) -> Path:
        """Return the scratch directory, made anew if a cleaner of temporary files deleted it."""
        self.scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
        _restore_counters()
        return self.scratch

    def listen(self) -> Listener:
        return Listener(self.address, self.secret.encode(), shared_memory=may_share_memory())


_counts: dict[Path, int] = {}  # the value that this process left in each counter's file


@atexit.register
def _restore_counters() -> None:
    """Write any counter that was deleted again, so that no number is given twice."""
    for counter, count in list(_counts.items()):
        if not counter.exists():
            counter.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with counter.open("ab") as file:
                file.truncate(count)


def may_share_memory() -> bool:
    transport = os.environ.get(environment.TRANSPORT, "").strip().lower()
    if transport not in ("", "auto", "shm", "tcp"):
        raise InvalidArgument(
            f"{environment.TRANSPORT} is {transport!r}. Set it to tcp, or leave it unset."
        )
    return transport != "tcp"


def worker_environment() -> WorkerEnvironment | None:
    """Return this worker's environment, or None if this process works alone.

    It does under plain `python`, in an independent job, and by itself in a batch job of many nodes.
    """
    found = _read_environment()
    if found is not None and found.pid != os.getpid():
        raise _second_process_error()
    return found


def independent_worker() -> tuple[str, int] | None:
    """Return a job key and this worker's slot in an independent job, or None in any other case.

    Unlike a job id, the key is unique across controllers.
    """
    variables = os.environ
    if variables.get(environment.MODE) != Mode.INDEPENDENT:
        return None
    job = hashlib.sha256(variables[environment.SECRET].encode()).hexdigest()[:16]
    return job, int(variables[environment.WORKER])


def address_of(listener: Listener) -> Address:
    endpoint = listener.endpoint
    return Address(endpoint.host, endpoint.port, endpoint.machine)


def endpoint_of(address: Address) -> Endpoint:
    return Endpoint(address.host, address.port, address.machine)


@cache
def _read_environment() -> WorkerEnvironment | None:
    variables = os.environ
    if variables.get(environment.MODE, Mode.INDEPENDENT) == Mode.INDEPENDENT:
        return None
    if environment.BATCH in variables and not _spans_batch_job():
        return None
    slot, attempt = int(variables[environment.WORKER]), int(variables[environment.RESTARTS])
    scratch = Path(variables[environment.SCRATCH])
    scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:  # held until this process ends
        lock = os.open(scratch / "lock", os.O_WRONLY | os.O_CREAT)
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise _second_process_error() from None
    except OSError as error:  # without locks, it is the controller that notices a second process
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
    return WorkerEnvironment(
        worker=WorkerId(variables[environment.JOB_ID], slot, attempt),
        mode=Mode(variables[environment.MODE]),
        min_workers=int(variables[environment.MIN_WORKERS]),
        max_workers=int(variables[environment.MAX_WORKERS]),
        node=variables[environment.NODE],
        address=variables[environment.NODE_ADDRESS],
        secret=variables[environment.SECRET],
        contact_file=Path(variables[environment.CONTACT_FILE]),
        scratch=scratch,
        pid=os.getpid(),
    )


def _spans_batch_job() -> bool:
    """Return whether each worker of a batch job runs this program, or False if only this one does.

    The other workers only hold their nodes, so a gang would wait for them for ever.
    """
    workers, tasks, used = (
        int(os.environ.get(name, 1))
        for name in (environment.MAX_WORKERS, environment.STEP_TASKS, environment.STEP_WORKERS)
    )
    if workers == 1 or tasks == used == workers:
        return True
    if tasks > 1:
        raise InvalidArgument(
            f"shoal's training and collectives need one task on each of the job's {workers} nodes, "
            f"and this step has {tasks} tasks on {used} of them. Run it with one on each."
        )
    warn(
        f"this process works alone, and the job keeps no checkpoint of it. To use the job's "
        f"{workers} nodes, run it as a step with one task on each."
    )
    return False


def _second_process_error() -> InvalidArgument:
    return InvalidArgument(
        "another process of this worker already uses shoal's training or collectives. "
        "Only one at a time can: call them from the worker's main process."
    )
