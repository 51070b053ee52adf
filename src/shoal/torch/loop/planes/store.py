"""The key-value store through which a `torch.distributed` group finds its members."""

import threading
from datetime import timedelta

from torch.distributed import Store  # type: ignore[attr-defined]

from shoal.errors import PeerLost


class MeshStore(Store):
    """A store of which each worker has a copy, so that it needs no server and no port.

    Its owner sends `take_news` to all workers over the mesh, and gives theirs to `learn`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[str, bytes] = {}
        self._news: dict[str, bytes] = {}
        self._changed = threading.Condition()
        self._is_closed = False

    def take_news(self) -> dict[str, bytes]:
        with self._changed:
            news, self._news = self._news, {}
        return news

    def learn(self, news: dict[str, bytes]) -> None:
        with self._changed:
            self._known |= news
            self._changed.notify_all()

    def close(self) -> None:
        """Make every wait for a missing key raise, which ends a backend's constructor."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def set(self, key: str, value: str | bytes) -> None:
        with self._changed:
            self._known[key] = self._news[key] = value.encode() if isinstance(value, str) else value

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._known[key]

    def check(self, keys: list[str]) -> bool:
        return all(key in self._known for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or self.check(keys))
        if not self.check(keys):
            raise PeerLost("the group was closed before all its members had joined")
