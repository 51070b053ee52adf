"""One cgroup, read and written through its files."""

import asyncio
import os
import signal
from contextlib import suppress
from pathlib import Path

_POLL_INTERVAL = 0.005


class Cgroup:
    """A directory of the cgroup v2 file system."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def child(self, name: str) -> "Cgroup":
        """Return the child of this name, which is made if it is missing."""
        (self.path / name).mkdir(mode=0o755, exist_ok=True)
        return Cgroup(self.path / name)

    def children(self) -> list["Cgroup"]:
        with suppress(FileNotFoundError):
            return [Cgroup(path) for path in self.path.iterdir() if path.is_dir()]
        return []

    def words(self, name: str) -> list[str]:
        """Return the words in one of its files, or none if it has no such file."""
        with suppress(OSError):
            return (self.path / name).read_text().split()
        return []

    def count(self, name: str, key: str) -> int:
        """Return a counter in a file of keys and values, such as memory.events."""
        words = self.words(name)
        return int(words[words.index(key) + 1]) if key in words else 0

    def write(self, name: str, value: int | str) -> None:
        with open(os.open(self.path / name, os.O_WRONLY), "wb", buffering=0) as file:
            file.write(str(value).encode())

    def enable(self, controllers: list[str]) -> None:
        """Let its children have limits of these controllers."""
        self.write("cgroup.subtree_control", " ".join(f"+{name}" for name in controllers))

    def pids(self) -> list[int]:
        # A process of another pid namespace is listed as 0, which would mean the caller.
        return [pid for pid in map(int, self.words("cgroup.procs")) if pid]

    def add(self, pid: int) -> None:
        """Move a process here, unless it has ended. Its children stay where they are."""
        with suppress(ProcessLookupError):
            self.write("cgroup.procs", pid)

    def kill(self, spare: int | None = None) -> None:
        """Send SIGKILL to its processes and those below it, except to `spare`."""
        if spare is None:
            with suppress(OSError):  # the file came with Linux 5.14
                self.write("cgroup.kill", 1)
                return
        for pid in set(self.pids()) - {spare}:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        for child in self.children():
            child.kill(spare)

    def try_remove(self) -> bool:
        """Remove it with its children. False if a process is still in it."""
        for child in self.children():
            child.try_remove()
        with suppress(OSError):
            self.path.rmdir()
        return not self.path.exists()

    async def remove(self, timeout: float, kill_after: float = 0.0) -> bool:
        """Kill what is left in it, and remove it. False if something outlasts `timeout`."""
        waited = 0.0
        while not self.try_remove():
            if waited > timeout:
                return False
            if waited >= kill_after:
                self.kill()
            await asyncio.sleep(pause := max(_POLL_INTERVAL, waited / 4))
            waited += pause
        return True
