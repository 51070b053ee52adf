"""Packing the directory of `--ship` into an archive, without the files that git would ignore."""

import os
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from pathspec import GitIgnoreSpec

from shoal.errors import InvalidArgument
from shoal.records.jobs import MAX_SHIPPED_BYTES, MAX_SHIPPED_FILES
from shoal.util.units import format_size

_NEVER_SHIPPED = {".git", ".venv", "__pycache__"}
_MAX_DEPTH = 100
_REMEDY = "List what the job does not need in .gitignore, and keep data on shared storage."

_Rules = list[tuple[Path, GitIgnoreSpec]]  # .gitignore rules by directory, the innermost first


@contextmanager
def packed(directory: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Yield a temporary tar archive of a directory, with its files' modes and times.

    The same files always give the same archive.
    """
    root = Path(os.path.expanduser(directory)).resolve()
    if not root.is_dir():
        raise InvalidArgument(f"--ship {os.fspath(directory)}: there is no such directory.")
    with tempfile.TemporaryFile() as file:
        try:
            paths = _paths_to_ship(root)
            with tarfile.open(fileobj=file, mode="w") as archive:
                for path in paths:
                    _add(archive, path, root)
        except OSError as error:
            raise InvalidArgument(
                f"--ship cannot read or pack a file: {error}. {_REMEDY}"
            ) from None
        file.seek(0)
        yield file


def _paths_to_ship(root: Path) -> list[Path]:
    """Return the paths to pack, or raise if they exceed the limit on size or on file count."""
    sizes: dict[Path, int] = {}
    total = 0
    for path in _walk(root, root, _rules_above(root)):
        sizes[path] = path.stat().st_size if path.is_file() else 0
        total += sizes[path]
        if total > MAX_SHIPPED_BYTES or len(sizes) > MAX_SHIPPED_FILES:
            largest = max(sizes, key=sizes.__getitem__)
            raise InvalidArgument(
                f"--ship takes at most {format_size(MAX_SHIPPED_BYTES)} and {MAX_SHIPPED_FILES:,} "
                f"files, and {root} has more; {largest.relative_to(root)} alone has "
                f"{format_size(sizes[largest])}. {_REMEDY}"
            )
    return list(sizes)


def _walk(root: Path, directory: Path, outer: _Rules) -> Iterator[Path]:
    if len(directory.parts) - len(root.parts) > _MAX_DEPTH:
        raise InvalidArgument(f"--ship takes directories up to {_MAX_DEPTH} deep. {_REMEDY}")
    rules = _rules_in(directory) + outer
    for path in sorted(directory.iterdir()):
        is_directory = path.is_dir() and not path.is_symlink()
        if path.name in _NEVER_SHIPPED or _is_ignored(path, is_directory, rules):
            continue
        if path.is_dir() and not path.resolve().is_relative_to(root):
            raise InvalidArgument(f"{path} links to a directory outside --ship {root}. {_REMEDY}")
        if path.is_dir() or path.is_file():  # and no socket, pipe or broken link
            yield path
        if is_directory:
            yield from _walk(root, path, rules)


def _is_ignored(path: Path, is_directory: bool, rules: _Rules) -> bool:
    for base, spec in rules:
        is_ignored = spec.check_file(f"{path.relative_to(base)}{'/' * is_directory}").include
        if is_ignored is not None:
            return is_ignored
    return False


def _rules_above(root: Path) -> _Rules:
    """Return the .gitignore rules of `root`'s parent directories within its git repository.

    If they would ignore `root` itself, no rules are returned.
    """
    top = next(
        (directory for directory in [root, *root.parents] if (directory / ".git").exists()), root
    )
    rules = [
        r
        for directory in root.parents
        if directory.is_relative_to(top)
        for r in _rules_in(directory)
    ]
    return [] if _is_ignored(root, True, rules) else rules


def _rules_in(directory: Path) -> _Rules:
    path = directory / ".gitignore"
    if not path.is_file():
        return []
    try:
        text = os.fsdecode(path.read_text("utf-8-sig").encode())  # spelled as file names are
        return [(directory, GitIgnoreSpec.from_lines(text.splitlines()))]
    except ValueError as error:
        raise InvalidArgument(
            f"cannot read {path}: {error}. Fix it, and save it as UTF-8."
        ) from None


def _add(archive: tarfile.TarFile, path: Path, root: Path) -> None:
    # A link to a file becomes a copy, since its target may not be shipped.
    archive.dereference = path.is_file()
    entry = archive.gettarinfo(path, str(path.relative_to(root)))
    if entry.issym():
        entry.linkname = os.path.relpath(path.resolve(), path.parent)
    if entry.isfile():
        with path.open("rb") as content:
            archive.addfile(entry, content)
    else:
        archive.addfile(entry)
