"""Recognizing the errors that a `ulimit` or a full disk causes, and saying what to do."""

import errno
import os
import resource

_PAGE_BYTES = 4096
_MEMORY = "Free some memory, or raise `ulimit -v`."
_PROCESSES = "End some processes, or raise `ulimit -u` or `ulimit -v`."
_REMEDIES = {
    errno.EMFILE: "Raise `ulimit -n`.",
    errno.EFBIG: "Raise `ulimit -f`.",
    errno.EAGAIN: _PROCESSES,
    errno.ENOMEM: _MEMORY,
    errno.ENOSPC: "Free some disk space, and try again.",
    errno.EDQUOT: "Free some disk space, and try again.",
}


def explain_limit(error: BaseException | None) -> str | None:
    """Return a message with the remedy if `error` comes of a limit, and otherwise None."""
    if isinstance(error, OSError) and error.errno in _REMEDIES:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = "the disk is full" if is_full else str(error.strerror).lower()
        if error.errno == errno.EAGAIN:
            cause = "cannot start a process"
        place = f" at {error.filename}" if error.filename else ""
        return f"{cause}{place}. {_REMEDIES[error.errno]}"
    if isinstance(error, RuntimeError) and "can't start new thread" in str(error):
        return f"cannot start a thread. {_PROCESSES}"
    is_unmapped = isinstance(error, ImportError) and " map " in str(error)
    if isinstance(error, MemoryError) or is_unmapped:
        return f"out of memory. {_MEMORY}"
    return None


def remedy_for(error: OSError) -> str:
    """Return the remedy for `error` if it comes of a limit, and otherwise ""."""
    return _REMEDIES.get(error.errno or 0, "")


def is_at_size_limit(path: str) -> bool:
    """Return whether a file has less than a page left before it reaches `ulimit -f`."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    try:
        return limit != resource.RLIM_INFINITY and os.path.getsize(path) + _PAGE_BYTES > limit
    except OSError:
        return False
