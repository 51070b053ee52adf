"""The limit on a process's open files, which `ulimit -n` shows."""

import os
import resource

_ORDINARY_LIMIT = "SHOAL_ORDINARY_OPEN_FILES"


def raise_open_files_limit() -> int:
    """Raise this process's soft limit on open files to its hard limit, and return the old one.

    A child inherits the raised limit, as a local agent does from its controller. So the old one is
    left in the environment, and this function returns it in the child too.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    if (inherited := os.environ.get(_ORDINARY_LIMIT, "")).isdecimal():
        soft = min(soft, int(inherited))
    os.environ[_ORDINARY_LIMIT] = str(soft)
    return soft
