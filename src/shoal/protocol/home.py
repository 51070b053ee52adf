"""The directory in which a controller keeps its state, and through which local clients find it."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from msgspec import Struct, field

from shoal.errors import Unavailable
from shoal.protocol import environment
from shoal.protocol.codec import decode, encode
from shoal.protocol.handshake import write_private

# A command that checks for a controller holds the directory's lock for an instant.
_LOCK_PATIENCE = 1.0


# Field names are spelt out so that renaming an attribute cannot change the file's format.
class ApiAddress(Struct, frozen=True):
    """The URL of the controller's HTTP API, and its TLS certificate if it has one."""

    url: str = field(name="url")
    certificate: str | None = field(name="certificate", default=None)


class Home:
    """The controller's state directory (SHOAL_HOME), and the paths inside it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.database = root / "shoal.db"
        self.last_job = root / "last-job"
        self.token = root / "token"
        self.checkpoints = root / "saves"
        self.uploads = root / "uploads"
        self.nodes = root / "nodes"
        self.queue_history = root / "queue-history.json"
        self._lock = root / "controller.lock"
        self._endpoint = root / "api.json"
        self._published: ApiAddress | None = None
        self._held: int | None = None  # the lock file's descriptor, while this process has the lock

    @classmethod
    def default(cls) -> Self:
        """Return the directory that SHOAL_HOME names, or else the one in the user's home."""
        chosen = os.environ.get(environment.HOME)
        try:
            root = Path(chosen or _user_state_directory())
            return cls(root.expanduser().absolute())
        except (RuntimeError, KeyError, OSError):
            cause = f"{chosen!r} cannot be found" if chosen else "you have no home directory"
            raise Unavailable(
                f"{cause}. Set {environment.HOME} to the full path of a directory for the state."
            ) from None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the directory inside the block, so that no second controller can use it.

        The lock ends with the process, however that dies. It is on the directory itself, which
        outlasts any file in it, and on a lock file, which is all that shoal 0.1.0 looks at.
        """
        with ExitStack() as cleanup:
            try:
                self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
                directory = os.open(self.root, os.O_RDONLY)
                cleanup.callback(os.close, directory)
                deadline = time.monotonic() + _LOCK_PATIENCE
                while _is_taken(directory, fcntl.LOCK_EX):
                    if time.monotonic() > deadline:
                        raise self._in_use()
                    time.sleep(0.02)
                self._take_lock_file()
            except OSError as error:
                raise Unavailable(
                    f"cannot keep state in {self.root}: {error.strerror}. Set {environment.HOME} "
                    "to a directory that you can write, on a local disk."
                ) from None
            cleanup.callback(self._release_lock_file)
            yield

    def restore_files(self) -> None:
        """Put back the lock file and the API's address, if they were deleted or replaced.

        Raises Unavailable if another controller has taken the lock file meanwhile.
        """
        if self._held is None:
            return
        with suppress(OSError):  # a full disk is no reason to stop
            if not (self._lock.exists() and os.path.samefile(self._held, self._lock)):
                self._take_lock_file()
            if self._published is not None and self.endpoint() != self._published:
                self.publish(self._published)

    def is_locked(self) -> bool:
        """Return whether a running controller has locked this directory.

        The controller itself must not call this: closing the file would release its lock.
        """
        with suppress(OSError), self._lock.open() as lock:
            try:
                os.lockf(lock.fileno(), os.F_TEST, 0)
            except (BlockingIOError, PermissionError):
                return True
        try:
            directory = os.open(self.root, os.O_RDONLY | os.O_DIRECTORY)
        except OSError:
            return False
        try:
            return _is_taken(directory, fcntl.LOCK_SH)
        finally:
            os.close(directory)

    def endpoint(self) -> ApiAddress | None:
        """Return the API address of the controller that is running here, or that ran last."""
        try:
            return decode(self._endpoint.read_bytes(), ApiAddress)
        except (OSError, ValueError):
            return None

    def publish(self, endpoint: ApiAddress) -> None:
        write_private(self._endpoint, encode(endpoint))
        self._published = endpoint

    def _take_lock_file(self) -> None:
        descriptor = os.open(self._lock, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            os.lockf(descriptor, os.F_TLOCK, 0)
        except OSError as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError | PermissionError):
                raise self._in_use() from None
            raise
        self._release_lock_file()
        self._held = descriptor

    def _release_lock_file(self) -> None:
        if self._held is not None:
            os.close(self._held)
            self._held = None

    def _in_use(self) -> Unavailable:
        return Unavailable(
            f"a controller is already running in {self.root}. Use it, stop it, or set "
            f"{environment.HOME} to another directory."
        )


def is_controller_expected() -> bool:
    """Return whether SHOAL_ADDRESS names a controller, or one is running in SHOAL_HOME."""
    try:
        return bool(os.environ.get(environment.ADDRESS)) or Home.default().is_locked()
    except Unavailable:
        return False  # there is no home in which one could run


def _user_state_directory() -> str:
    import platformdirs  # slow to load, and a client of a team's controller has no use for it

    return platformdirs.user_state_dir("shoal")


def _is_taken(directory: int, kind: int) -> bool:
    """Try to lock an open directory, and return whether another process's lock prevented it."""
    try:
        fcntl.flock(directory, kind | fcntl.LOCK_NB)
    except OSError as error:
        # Where directories cannot be locked, the lock file has to do.
        return isinstance(error, BlockingIOError)
    return False
