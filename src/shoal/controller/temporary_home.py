"""The directory of an embedded controller, which must outlast a cleaning of temporary files."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from shoal.errors import Unavailable
from shoal.protocol.handshake import write_private
from shoal.protocol.home import Home
from shoal.util.limits import explain_limit

# Leaves room for the paths inside the directory, since Linux takes 4,096 bytes in all.
_LONGEST_FOLDER = 3000


class TemporaryHome(Home):
    """A new state directory in the temporary folder, which `close` removes."""

    def __init__(self) -> None:
        try:
            self.folder = tempfile.gettempdir()
            if len(os.fsencode(self.folder)) > _LONGEST_FOLDER:
                self.folder = "/tmp"
            super().__init__(Path(tempfile.mkdtemp(prefix="shoal-", dir=self.folder)))
            self._directory = os.open(self.root, os.O_RDONLY)
        except OSError as error:
            raise Unavailable(
                explain_limit(error)
                or "cannot write in any temporary folder. Set TMPDIR to a folder that has room, "
                "and check `ulimit -f` and `ulimit -n`."
            ) from None
        with suppress(OSError):  # systemd's cleaner spares a locked directory
            fcntl.flock(self._directory, fcntl.LOCK_SH | fcntl.LOCK_NB)
        self._kept: dict[Path, bytes] = {}

    def close(self) -> None:
        os.close(self._directory)
        shutil.rmtree(self.root, ignore_errors=True)

    def keep(self, paths: Iterable[Path]) -> None:
        """Remember these small files' contents, for `restore_kept`."""
        self._kept |= {path: path.read_bytes() for path in paths}

    def restore_kept(self) -> bool:
        """Write the kept files that are missing, and return whether there were any."""
        missing = [path for path in self._kept if not path.exists()]
        for path in missing:
            with suppress(FileNotFoundError):  # the cleaner is still at work
                self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
                if self.root.lstat().st_uid != os.geteuid():
                    raise self.error("was cleaned, and another user took the job's directory")
                self.root.chmod(0o700)
                path.parent.mkdir(parents=True, exist_ok=True)
                write_private(path, self._kept[path])
        return bool(missing)

    def error(self, what_happened: str) -> Unavailable:
        return Unavailable(
            f"the temporary folder {self.folder} {what_happened}. Set TMPDIR to another folder."
        )
