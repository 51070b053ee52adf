"""The request and the reply of a search for jobs, which lists an array's elements one by one."""

from typing import Annotated, Self

from msgspec import DecodeError, Meta, Struct, json

from shoal.protocol.api import LATEST_TIME, JobStatus
from shoal.protocol.codec import decode, encode

MAX_SEARCHED = 100_000
_Words = Annotated[list[str], Meta(max_length=MAX_SEARCHED)]
_Place = Annotated[int, Meta(ge=0, le=10**18)]


class Search(Struct, frozen=True, kw_only=True):
    """The conditions that a job must all meet. An empty list matches any job."""

    jobs: _Words = []  # an array's id stands for its elements. Unknown ids are passed over
    users: _Words = []
    mine: bool = False  # adds the caller to `users`
    # The caller's account on their machine. In `users` it means the caller, unless it is a user.
    login: str | None = None
    names: _Words = []
    # Jobs that ended at this Unix time or later are listed too. None lists only unfinished ones.
    ended_after: Annotated[float, Meta(ge=0, le=LATEST_TIME)] | None = None
    page: tuple[_Place, _Place] | None = None  # the `next_page` of the last reply


class Match(Struct, frozen=True, omit_defaults=True):
    """A job or an element that a search found."""

    status: JobStatus
    waits: str = ""  # for a queued job, a `reason` as `why` gives it
    # Set if it stands for all of these elements, which are alike. `status` is the first one's.
    indices: str | None = None
    array_limit: int | None = None  # the most elements of its array that run at once
    has_script: bool = False
    # These four are as in `JobSpec`.
    whole_nodes: bool = False
    required_nodes: tuple[str, ...] = ()
    excluded_nodes: tuple[str, ...] = ()
    needs_one_dependency: bool = False


class Matches(Struct, frozen=True):
    """One page of a search. The first has every unfinished job, and ended ones may need more."""

    matches: list[Match]
    next_page: tuple[int, int] | None = None

    # A page may be megabytes. msgspec's JSON is several times as fast as the codec's, but cannot
    # spell the bytes of a name or a path that are not UTF-8.

    def pack(self) -> bytes:
        try:
            return json.encode(self)
        except UnicodeEncodeError:
            return encode(self)

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        try:
            return json.decode(data, type=cls)
        except DecodeError:
            return decode(data, cls)
