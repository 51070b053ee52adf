"""The directory in which a controller keeps its state, and through which local clients find it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import platformdirs
from msgspec import Struct, field

from shoal.errors import Unavailable
from shoal.protocol import environment
from shoal.protocol.codec import decode, encode
from shoal.protocol.handshake import write_private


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
        self._lock = root / "controller.lock"
        self._endpoint = root / "api.json"

    @classmethod
    def default(cls) -> Self:
        chosen = os.environ.get(environment.HOME)
        root = Path(chosen).expanduser() if chosen else platformdirs.user_state_path("shoal")
        return cls(root.absolute())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the directory inside the block, so that no second controller can use it.

        The lock ends with the process, however that dies.
        """
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = self._lock.open("a")
        except OSError as error:
            raise Unavailable(
                f"cannot keep state in {self.root}: {error.strerror}. Set {environment.HOME} to a "
                "directory that you can write."
            ) from None
        with lock:
            try:
                os.lockf(lock.fileno(), os.F_TLOCK, 0)
            except (BlockingIOError, PermissionError):
                raise Unavailable(
                    f"a controller is already running in {self.root}. Use it, stop it, or set "
                    f"{environment.HOME} to another directory."
                ) from None
            yield

    def is_locked(self) -> bool:
        """Return whether a running controller has locked this directory.

        The controller itself must not call this: closing the file would release its lock.
        """
        try:
            lock = self._lock.open()
        except OSError:
            return False
        with lock:
            try:
                os.lockf(lock.fileno(), os.F_TEST, 0)
            except (BlockingIOError, PermissionError):
                return True
        return False

    def endpoint(self) -> ApiAddress | None:
        """Return the API address of the controller that is running here, or that ran last."""
        try:
            return decode(self._endpoint.read_bytes(), ApiAddress)
        except (OSError, ValueError):
            return None

    def publish(self, endpoint: ApiAddress) -> None:
        write_private(self._endpoint, encode(endpoint))


def is_controller_expected() -> bool:
    """Return whether SHOAL_ADDRESS names a controller, or one is running in SHOAL_HOME."""
    return bool(os.environ.get(environment.ADDRESS)) or Home.default().is_locked()
