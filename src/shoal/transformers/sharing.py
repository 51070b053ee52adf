"""The work that the workers of one training share, and what follows each of their exchanges."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from shoal.torch.adapters import overriding
from shoal.torch.loop.loop import Loop
from shoal.torch.seeding import seed_globals
from shoal.transformers.evaluation import alone
from shoal.transformers.leadership import Reports


class Sharing:
    """A training's link to the other workers.

    Attributes:
        is_open: Whether `loop` has begun, and the training has not ended.
    """

    loop: Loop

    def __init__(self, trainer: Any, reports: Reports) -> None:
        self._trainer, self._reports = trainer, reports
        self.is_open = self._is_apart = False

    def map(self, task: Callable[[int], Any], count: int, name: str, **options: Any) -> list[Any]:
        """Share out tasks among the workers, if all of them are making this call."""
        if self._is_apart or not self.is_open or self.loop.is_in_exchange:
            return alone(task, count, name, expect=options.get("expect", lambda _: None))
        results = self.loop.map(task, count, name, **options)
        self.settle(name)
        return results

    def on_leader(self, function: Callable[[], Any], name: str) -> Any:
        return self.map(lambda _: function(), 1, name)[0]

    def take_leaders_control(self) -> None:
        """Decide as the leader does, since a callback may go by a clock, a file or a signal."""
        control = vars(self._trainer.control)
        control.update(self.on_leader(control.copy, "the callbacks"))

    def apart(self) -> AbstractContextManager[None]:
        """Return a context for calls that the other workers are not making."""
        return overriding(self, _is_apart=True)

    def settle(self, name: str) -> None:
        """Follow any change of leader in the exchange just made, and seed the code after it."""
        with self.apart():
            self._reports.settle(self.loop.call.is_leader)
        self.seed(name)

    def seed(self, *key: object) -> None:
        seed_globals(self._trainer.args.seed, self._trainer.state.global_step, *key)
