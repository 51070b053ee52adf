"""Hugging Face's `Trainer` made elastic, and a callback that lets the stock one heed a notice.

Names load on first use, since loading the trainer keeps Accelerate from starting a process group.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

for _name in ("torch", "transformers", "accelerate"):
    if find_spec(_name) is None:
        raise ModuleNotFoundError(
            f"shoal.transformers needs {_name}. In shoal's directory: "
            "pip install '.[transformers]'",
            name=_name,
        )

if TYPE_CHECKING:
    from shoal.transformers.preemption import PreemptionCallback, last_checkpoint
    from shoal.transformers.trainer import Seq2SeqTrainer, Trainer, elastic

__all__ = ["PreemptionCallback", "Seq2SeqTrainer", "Trainer", "elastic", "last_checkpoint"]

_FOR_STOCK_TRAINER = ("PreemptionCallback", "last_checkpoint")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'shoal.transformers' has no attribute {name!r}")
    module = "preemption" if name in _FOR_STOCK_TRAINER else "trainer"
    return getattr(import_module(f"shoal.transformers.{module}"), name)


def __dir__() -> list[str]:
    return __all__
