from contextlib import ExitStack

import pytest
from support.cluster import cluster_up


@pytest.fixture
def up(tmp_path):
    """Starts a cluster with the given config, which lasts until the test ends."""
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(cluster_up(tmp_path, *args, **options))
