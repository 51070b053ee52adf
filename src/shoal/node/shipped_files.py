"""Reading what a shipped job wrote, and nothing outside its folder."""

import heapq
import os
import stat
from contextlib import ExitStack
from pathlib import Path

from msgspec.structs import replace

from shoal.errors import InvalidArgument
from shoal.node.accounts.privileges import as_owner_of
from shoal.protocol.framing import FILE_CHUNK_BYTES
from shoal.records.job_files import FileInfo, FileRequest, parts_of

NAMES_PER_PAGE = 5000
_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


def read_shipped(folder: Path, request: FileRequest) -> tuple[FileInfo, bytes]:
    """Return what `request` asks for in a job's folder, with the bytes if it is a file."""
    try:
        with ExitStack() as cleanup:
            owner = cleanup.enter_context(as_owner_of(folder.parent))
            root = folder.parent.resolve() / folder.name
            path = root.joinpath(*parts_of(request.path))
            descriptor = _open_inside(root, path, cleanup)
            # The agent still has root's groups, which could open a hard link to another's file.
            if owner not in (None, os.fstat(descriptor).st_uid):
                raise InvalidArgument("it does not belong to the job's owner")
            info, data = _read(descriptor, request)
            return replace(info, is_link=path.is_symlink()), data
    except (FileNotFoundError, NotADirectoryError):
        return FileInfo(kind="missing"), b""
    except (OSError, ValueError, InvalidArgument) as error:
        reason = error.strerror if isinstance(error, OSError) else None
        return FileInfo(kind="refused", reason=reason or str(error)), b""


def _open_inside(root: Path, path: Path, cleanup: ExitStack) -> int:
    target = Path(os.path.realpath(path))
    if not target.is_relative_to(root):
        raise InvalidArgument("it is a link that leads out of the job's folder")
    # One part at a time and through no link, since a running job may put one there meanwhile.
    descriptor = os.open(root, _FLAGS | os.O_DIRECTORY)
    cleanup.callback(os.close, descriptor)
    for part in target.relative_to(root).parts:
        _require_ordinary(os.stat(part, dir_fd=descriptor, follow_symlinks=False))
        descriptor = os.open(part, _FLAGS, dir_fd=descriptor)
        cleanup.callback(os.close, descriptor)
    return descriptor


def _read(descriptor: int, request: FileRequest) -> tuple[FileInfo, bytes]:
    if stat.S_ISDIR(_require_ordinary(os.fstat(descriptor)).st_mode):
        with os.scandir(descriptor) as entries:
            later = (entry.name for entry in entries if entry.name > request.after)
            names = heapq.nsmallest(NAMES_PER_PAGE, later)
        return FileInfo(
            kind="folder", names=names, has_more_names=len(names) == NAMES_PER_PAGE
        ), b""
    before = os.fstat(descriptor)
    data = os.pread(descriptor, FILE_CHUNK_BYTES, request.offset)
    info = FileInfo(
        kind="file",
        size=before.st_size,
        mode=before.st_mode & 0o777,
        modified_ns=before.st_mtime_ns,
        inode=before.st_ino,
    )
    return info, data


def _require_ordinary(status: os.stat_result) -> os.stat_result:
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        raise InvalidArgument("it is neither a file nor a folder")
    return status
