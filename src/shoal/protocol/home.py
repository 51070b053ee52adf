"""The folder in which a controller keeps its state, and through which local clients find it."""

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
    """Where the API listens, and the certificate that it shows there."""

    url: str = field(name="url")
    certificate: str | None = field(name="certificate", default=None)


class Home:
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
    def claimed(self) -> Iterator[None]:
        """Be this folder's only controller. The claim ends with the process, however that dies."""
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = self._lock.open("a")
        except OSError as error:
            raise Unavailable(
                f"cannot keep state in {self.root}: {error.strerror}. Set {environment.HOME} to a "
                "folder that you can write."
            ) from None
        with lock:
            try:
                os.lockf(lock.fileno(), os.F_TLOCK, 0)
            except (BlockingIOError, PermissionError):
                raise Unavailable(
                    f"a controller is already running in {self.root}. Use it, stop it, or set "
                    f"{environment.HOME} to another folder."
                ) from None
            yield

    def is_claimed(self) -> bool:
        """Not for the controller itself, whose claim would end as the file is closed."""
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
        """That of the controller which is running, or else ran last."""
        try:
            return decode(self._endpoint.read_bytes(), ApiAddress)
        except (OSError, ValueError):
            return None

    def publish(self, endpoint: ApiAddress) -> None:
        write_private(self._endpoint, encode(endpoint))


def is_controller_expected() -> bool:
    return bool(os.environ.get(environment.ADDRESS)) or Home.default().is_claimed()
