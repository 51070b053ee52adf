import itertools

import pytest

from shoal.training.elastic import driver


@pytest.fixture
def restart(monkeypatch):
    """After a call of this, `train` takes itself for the first call of a new process."""
    return lambda: monkeypatch.setattr(driver, "_calls_alone", itertools.count())
