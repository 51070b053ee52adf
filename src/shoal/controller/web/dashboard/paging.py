"""The division of a long list into pages."""

from dataclasses import dataclass
from typing import Annotated, TypeVar
from urllib.parse import urlencode

from fastapi import Query

from shoal.protocol.api import MAX_COUNT

PAGE_ROWS = 100

Skip = Annotated[int, Query(ge=0, le=MAX_COUNT)]
T = TypeVar("T")


@dataclass(frozen=True)
class Pager:
    """Where a page lies in a list of `total` rows. Its links keep the parameters in `query`."""

    total: int
    skip: int
    query: dict[str, str]

    @classmethod
    def of(cls, total: int, skip: int, **query: str) -> "Pager":
        # A list may shrink while one of its pages is open, which then shows its end.
        return cls(total, skip if skip < total else _last_page(total), query)

    @property
    def end(self) -> int:
        return min(self.skip + PAGE_ROWS, self.total)

    def cut(self, rows: list[T]) -> list[T]:
        return rows[self.skip : self.end]

    def links(self) -> dict[str, str]:
        """Return the links to other pages by their labels, with "" for those that lead nowhere."""
        has_earlier, has_later = self.skip > 0, self.end < self.total
        return {
            "First": link(self.query) if has_earlier else "",
            "Previous": link(self.query, skip=max(0, self.skip - PAGE_ROWS)) if has_earlier else "",
            "Next": link(self.query, skip=self.end) if has_later else "",
            "Last": link(self.query, skip=_last_page(self.total)) if has_later else "",
        }


def link(query: dict[str, str], **more: object) -> str:
    """Return a link to the same path with these parameters, but for the empty ones."""
    return "?" + urlencode({name: value for name, value in (query | more).items() if value})


def _last_page(total: int) -> int:
    return max(0, total - 1) // PAGE_ROWS * PAGE_ROWS
