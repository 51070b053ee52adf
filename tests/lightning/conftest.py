"""Fixtures for the tests of `shoal.lightning`."""

import pytest

from shoal.training.calls import CallHistory
from shoal.training.elastic import driver


def pytest_itemcollected(item):
    # Lightning gives advice by warnings, as on the number of loader processes.
    item.add_marker(pytest.mark.filterwarnings("ignore:::lightning"))


@pytest.fixture(autouse=True)
def restart(monkeypatch):
    """A function that resets the call counter, so that training acts as in a new process."""

    def reset():
        monkeypatch.setattr(driver, "_calls_alone", CallHistory())

    reset()
    return reset
