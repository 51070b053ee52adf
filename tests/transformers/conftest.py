"""Fixtures for the tests of `shoal.transformers`."""

import pytest

from shoal.training.context import fixed_threads


@pytest.fixture(autouse=True)
def one_thread():
    """The stock Trainer's threads would only wait for each other on these tiny models."""
    with fixed_threads(1):
        yield
