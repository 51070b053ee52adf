"""Fixtures for the tests of `shoal.torch`."""

import pytest

from shoal.training.calls import CallHistory
from shoal.training.elastic import driver


@pytest.fixture
def restart(monkeypatch):
    """A function that resets the call counter, so that training acts as in a new process."""
    return lambda: monkeypatch.setattr(driver, "_calls_alone", CallHistory())
