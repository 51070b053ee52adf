"""Records for reading the files in a shipped job's folder, one bounded part at a time."""

from pathlib import PurePosixPath
from typing import Annotated, Literal

from msgspec import Meta, Struct

from shoal.errors import InvalidArgument

MAX_PATH_LENGTH = 4096


class FileRequest(Struct, frozen=True, kw_only=True):
    """A request for a file's bytes from `offset` on, or a folder's names that sort after `after`.

    `path` is relative to the job's folder. Without `node`, the first node that has it answers.
    """

    path: str = "."
    offset: Annotated[int, Meta(ge=0, le=1 << 62)] = 0
    after: Annotated[str, Meta(max_length=MAX_PATH_LENGTH)] = ""
    node: str | None = None


class FileInfo(Struct, frozen=True, kw_only=True):
    """What a path in a job's folder leads to, with a page of its names if it is a folder.

    For the kind "refused", `reason` says why it cannot be read.
    """

    kind: Literal["file", "folder", "missing", "refused"]
    reason: str = ""
    is_link: bool = False
    size: int = 0
    mode: int = 0
    modified_ns: int = 0
    inode: int = 0
    names: list[str] = []
    has_more_names: bool = False


def parts_of(path: str) -> tuple[str, ...]:
    """Return the parts of a path in a job's folder. Raises InvalidArgument if it could leave it."""
    parsed = PurePosixPath(path)
    if not path or len(path) > MAX_PATH_LENGTH or "\0" in path:
        raise InvalidArgument(f"a path has 1 to {MAX_PATH_LENGTH} characters, and no NUL.")
    if parsed.is_absolute() or ".." in parsed.parts:
        raise InvalidArgument(
            f"{path!r} is not inside the job's folder. Give a relative path without '..'."
        )
    return parsed.parts
