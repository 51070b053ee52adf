"""The interface of a source of batches, from which any worker can take any batch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from shoal.errors import InvalidArgument
from shoal.torch.seeding import preserved_rng_state


class Span(NamedTuple):
    """Consecutive batches of one epoch, such as those of a step."""

    epoch: int
    first: int
    size: int
    ends_epoch: bool


class MissingBatch(InvalidArgument):
    """A stream or a sampler has ended before a batch that it should have."""


class Batches(ABC):
    """A source whose batches depend only on the run's seed, their epoch and their index.

    Its methods may leave the global random generators in any state.
    """

    length: int | None  # batches in each epoch, or None if only `span` can find an epoch's end

    def span(self, epoch: int, first: int, most: int) -> Span:
        """Return the batches from `first` on: `most` of them, or the rest of the epoch."""
        assert self.length is not None
        size = min(most, self.length - first)
        return Span(epoch, first, size, first + size == self.length)

    def spans(self, most: int) -> Iterator[Span]:
        """Yield the first epoch's batches, `most` at a time, for an evaluation. It may be empty."""
        first, is_last = 0, self.length == 0
        while not is_last:
            try:
                with preserved_rng_state():
                    span = self.span(0, first, most)
            except MissingBatch:
                if first:
                    raise
                return
            yield span
            first, is_last = first + span.size, span.ends_epoch

    @abstractmethod
    def get(self, epoch: int, index: int) -> Any:
        """Return a batch, as it was made: a caller's changes to an earlier copy do not show."""

    def sample(self, span: Span) -> Any:
        """Return the span's first batch, for a comparison with the other workers'."""
        return self.get(span.epoch, span.first)

    def hold(self, span: Span) -> None:  # noqa: B027
        """Keep this span's batches once they are made, and no others: they may be needed again."""

    def expect(self, upcoming: Iterator[tuple[int, int]]) -> None:  # noqa: B027
        """Replace the epochs and indices of the batches to prefetch. They may never end."""

    def close(self) -> None:  # noqa: B027
        """End any loader processes. This may be called more than once."""
