"""The fixture of connected rank processes that the tests of collectives share."""

import pytest
from support.ranks import LAYOUTS, Gang


@pytest.fixture(scope="module", params=LAYOUTS)
def gang(request):
    """Connected ranks, in each layout, shared by the tests of a module."""
    with Gang(request.param) as ranks:
        yield ranks.connect()
