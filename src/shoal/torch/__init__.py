"""PyTorch on shoal: elastic training, and a `torch.distributed` backend named "shoal"."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        "shoal.torch needs PyTorch. In shoal's directory: pip install '.[torch]'", name="torch"
    )

from shoal.torch import backend as backend  # registers itself with torch.distributed
from shoal.torch.loop.run import Run
from shoal.torch.loop.step import Step
from shoal.torch.trainer.callbacks import Report
from shoal.torch.trainer.train import Result, train

__all__ = ["Report", "Result", "Run", "Step", "train"]
