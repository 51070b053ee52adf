"""What the adapters of training frameworks have in common."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from shoal.util.notices import warn


@contextmanager
def overriding(target: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes of one object for the block. They come before those of any subclass."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


def warn_of_untested_releases(adapter: str, tested: Mapping[ModuleType, str]) -> None:
    """Warn of each library that is not at the minor release, such as "2.6", that was tested."""
    for library, release in tested.items():
        name, installed = library.__name__, library.__version__
        if not installed.startswith(f"{release}."):
            warn(
                f"{adapter} was tested with {name} {release}, and this is {installed}. "
                f"If it fails, pip install '{name}=={release}.*'."
            )
