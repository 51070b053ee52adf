"""Lightning on shoal: a strategy that makes `Trainer.fit` elastic, and a callback for any other.

Names load on first use, so that a script that wants the callback loads nothing of the strategy.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if find_spec("lightning") is None:
    raise ModuleNotFoundError(
        "shoal.lightning needs Lightning. In shoal's directory: pip install '.[lightning]'",
        name="lightning",
    )

if TYPE_CHECKING:
    from shoal.lightning.preemption import PreemptionCallback
    from shoal.lightning.saves import last_checkpoint
    from shoal.lightning.strategy import ElasticStrategy

__all__ = ["ElasticStrategy", "PreemptionCallback", "last_checkpoint"]

_MODULES = {
    "ElasticStrategy": "strategy",
    "PreemptionCallback": "preemption",
    "last_checkpoint": "saves",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'shoal.lightning' has no attribute {name!r}")
    return getattr(import_module(f"shoal.lightning.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
