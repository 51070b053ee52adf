"""What `Run.steps` returns."""

from collections.abc import Callable, Generator

from shoal.torch.loop.step import Step


class Steps:
    """The steps of a loop. Like a `DataLoader`, it begins a new loop each time it is iterated.

    Only the `for` statement then holds the iterator, so a `break` closes it at once, even if the
    script keeps this object or a progress bar around it. With `next`, call `close` to break.
    """

    def __init__(
        self, begin: Callable[[], Generator[Step, None, None]], length: int | None
    ) -> None:
        self._begin, self._length = begin, length
        self._begun: Generator[Step, None, None] | None = None  # by `next`

    def __iter__(self) -> Generator[Step, None, None]:
        begun, self._begun = self._begun, None
        return begun or self._begin()

    def __next__(self) -> Step:
        self._begun = self._begun or self._begin()
        return next(self._begun)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("the number of steps is not known before the loop has ended.")
        return self._length

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        if self._begun is not None:
            self._begun.close()
