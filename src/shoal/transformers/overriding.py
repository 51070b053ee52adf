"""Overrides of an object's attributes, which come before those of any subclass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def overriding(target: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes of one object for the block.

    A user's subclass reaches the stock methods by `super()`, so it still sees real batches.
    """
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)
