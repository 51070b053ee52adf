"""Keeps the code that one worker runs for a batch from changing the state that all share."""

from typing import Any

from shoal.errors import InvalidArgument
from shoal.torch.seeding import seed_from
from shoal.torch.state.digests import digest_of
from shoal.torch.state.entries import Entry, ObjectEntry, ValueEntry
from shoal.torch.state.lock import StateLock
from shoal.torch.state.run_state import RunState, versions_of


class Isolation:
    """The state as it is when shared work begins, to which it is rolled back after each task.

    Buffers, modes and the state's random generators are restored. A changed parameter is refused.
    """

    def __init__(self, state: RunState, lock: StateLock, remedy: str) -> None:
        self._state, self._lock, self._remedy = state, lock, remedy
        for entry in state.modules:
            entry.buffers.commit()
        self._versions = versions_of(state.parameters)
        self._generators = [(generator, generator.get_state()) for generator in state.generators]
        self._digests: dict[Entry, str] = {}

    def watch_values(self) -> None:
        """Also refuse a change to a scheduler, a plain value or the like, at the cost of hashes.

        Workers with equal shares would change it alike, so that no comparison would tell.
        """
        entries = (e for e in self._state.entries if type(e) in (ObjectEntry, ValueEntry))
        self._digests = {entry: _digest(entry) for entry in entries}

    def seed_generators(self, *key: object) -> None:
        """Give the state's generators a stream that depends on their states and on the task."""
        for generator, state in self._generators:
            generator.manual_seed(seed_from(state.numpy().tobytes(), *key))

    def buffer_changes(self) -> list[dict[str, Any]]:
        return [entry.buffers.changes() for entry in self._state.modules]

    def apply(self, changes: list[dict[str, Any]]) -> None:
        for entry, plain in zip(self._state.modules, changes, strict=True):
            entry.buffers.write(plain)

    def roll_back(self) -> None:
        for entry in self._state.modules:
            entry.buffers.restore()
        for generator, state in self._generators:
            generator.set_state(state)

    def require_unchanged(self, culprit: str) -> None:
        parameters = self._state.parameters
        if versions_of(parameters) != self._versions:
            versions = zip(parameters, self._versions, strict=True)
            name = next(self._state.names[p] for p, version in versions if p._version != version)
            self._lock.flaw = f"{culprit} changed a parameter"
            raise InvalidArgument(
                f"{culprit} changed {name} in place, which would happen on one worker only. "
                f"{self._remedy}"
            )
        for entry, digest in self._digests.items():
            if _digest(entry) != digest:
                self._lock.flaw = f"{culprit} changed {entry.what}"
                raise InvalidArgument(
                    f"{culprit} changed {entry.what}, so the result would depend on how many "
                    "batches each worker runs. Change it after the inner loop, once for each step, "
                    "and collect a batch's numbers with step.log."
                )


def _digest(entry: Entry) -> str:
    return digest_of(entry.capture([])())
