"""Hugging Face's `Trainer`, elastic and with the same bits on any number of workers.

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
    from shoal.transformers.trainer import Seq2SeqTrainer, Trainer, elastic

__all__ = ["Seq2SeqTrainer", "Trainer", "elastic"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'shoal.transformers' has no attribute {name!r}")
    return getattr(import_module("shoal.transformers.trainer"), name)


def __dir__() -> list[str]:
    return __all__
