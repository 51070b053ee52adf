"""The limit on a process's open files, which `ulimit -n` shows."""

import resource


def raise_open_files_limit() -> int:
    """Raise this process's soft limit on open files to its hard limit, and return the old one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return soft
