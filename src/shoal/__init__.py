"""Share a team's machines for machine learning, without losing work to crashes or preemption.

Names load on first use, so that importing shoal costs a worker nothing that it does not need.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shoal.errors import ShoalError

if TYPE_CHECKING:
    from shoal.client import Client
    from shoal.training.context import current
    from shoal.training.gang import world
    from shoal.training.iterate import Done, Result, iterate
    from shoal.training.metrics.recording import log
    from shoal.training.notice.stopping import requeue, should_stop

__all__ = [
    "Client",
    "Done",
    "Result",
    "ShoalError",
    "current",
    "iterate",
    "log",
    "requeue",
    "should_stop",
    "world",
]

_MODULES = {
    "Client": "shoal.client",
    "Done": "shoal.training.iterate",
    "Result": "shoal.training.iterate",
    "current": "shoal.training.context",
    "iterate": "shoal.training.iterate",
    "log": "shoal.training.metrics.recording",
    "requeue": "shoal.training.notice.stopping",
    "should_stop": "shoal.training.notice.stopping",
    "world": "shoal.training.gang",
}
# Each needs an extra, so they are not in `__all__`, where `import *` and `help` would load them.
_PACKAGES = ("lightning", "torch", "transformers")


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"shoal.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'shoal' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
