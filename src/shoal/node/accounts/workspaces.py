"""The folders in which jobs that run under their owners' accounts keep their files on a node.

The node's own directory is closed to users, so these lie in a temporary folder of root's. It holds
a workspace for each job, and a copy of the controller's address.
"""

import os
import shutil
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from shoal.node.accounts import privileges

# Before /tmp, since it outlasts a reboot, as a shipped job's results should.
_FOLDERS = ("/var/tmp", "/tmp")


def find(link: Path) -> Path | None:
    """Return the folder of workspaces that `link` names, unless it is gone or was replaced."""
    with suppress(OSError):
        found = (folder := link.readlink()).lstat()
        if stat.S_ISDIR(found.st_mode) and found.st_uid == 0:
            return folder
    return None


def create(link: Path) -> Path:
    """Make a folder of workspaces that users can enter but not list, and point `link` at it."""
    candidates = (Path(name).resolve() for name in (os.environ.get("TMPDIR"), *_FOLDERS) if name)
    # A stored script could not run from a file system that is mounted noexec.
    for parent in sorted(filter(_is_fit, candidates), key=_is_noexec):
        with suppress(OSError):
            folder = Path(tempfile.mkdtemp(prefix="shoal-jobs-", dir=parent))
            folder.chmod(0o711)
            link.unlink(missing_ok=True)
            link.symlink_to(folder)
            return folder
    raise OSError(
        "it has no temporary folder for jobs. Start it with a TMPDIR that root owns and all "
        "users may enter"
    )


def remove(workspace: Path, path: Path) -> None:
    """Remove as much of the tree at `path` as the owner of `workspace` could."""
    with suppress(OSError, RecursionError), privileges.as_owner_of(workspace):
        if not stat.S_ISDIR(path.lstat().st_mode):  # `rmtree` would open it, and a pipe blocks
            path.unlink()
            return
        shutil.rmtree(path, ignore_errors=True)
        for parent, folders, _ in os.walk(path):  # what is left may be read-only
            for folder in (Path(parent, name) for name in folders):
                with suppress(OSError):
                    if not folder.is_symlink():
                        folder.chmod(0o700)
        shutil.rmtree(path, ignore_errors=True)


def _is_noexec(parent: Path) -> bool:
    return bool(os.statvfs(parent).f_flag & os.ST_NOEXEC)


def _is_fit(parent: Path) -> bool:
    """Return whether every user can reach a folder, and none can move what root puts in it."""
    try:
        path = [each.stat() for each in (parent, *parent.parents)]
    except OSError:
        return False
    return all(
        each.st_uid == 0
        and each.st_mode & stat.S_IXOTH
        and (each.st_mode & stat.S_ISVTX or not each.st_mode & 0o022)
        for each in path
    )
