"""The fixture that starts a real cluster for a controller test."""

from contextlib import ExitStack

import pytest
from support.cluster import cluster_up


@pytest.fixture
def up(tmp_path):
    """A function that starts a cluster with the given config. The cluster ends with the test."""
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(cluster_up(tmp_path, *args, **options))
