"""The source of an earlier commit of this repository, as the peer of a benchmark."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

BEFORE_MEASURING = "33ad8a5"  # it has no accounts or cgroups either


@contextmanager
def source_at(commit: str) -> Iterator[Path]:
    """Yield a directory from which shoal can be imported as it was at `commit`."""
    command = ["git", "-C", Path(__file__).parents[2], "archive", commit, "src"]
    archive = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(["tar", "-xC", directory], input=archive, check=True)
        yield Path(directory, "src")
