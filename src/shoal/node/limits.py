"""Messages for a worker that cannot start because of a `ulimit` on its node."""

import errno
import resource

from shoal.protocol import environment
from shoal.protocol.messages import Launch


def job_size(launch: Launch) -> int:
    return int(launch.environment.get(environment.MAX_WORKERS, 1))


def too_few_open_files(needed: int) -> str:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if needed <= limit:  # the count leaves out files that are open only for a moment
        needed = 2 * limit
    return (
        f"its agent may open only {limit} files, one for each worker. "
        f"Raise `ulimit -n` there to {needed} or more, or run fewer workers"
    )


def too_few_processes(workers: int) -> str:
    limit = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    shown = "unlimited" if limit == resource.RLIM_INFINITY else limit
    return (
        f"no more processes are allowed. The job needs up to {2 * workers} there, besides its "
        f"threads. Raise `ulimit -u` (it is {shown}) or the container's limit, or run fewer workers"
    )


def is_out_of_processes(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno == errno.EAGAIN
