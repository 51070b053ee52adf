"""Lightning on shoal: a strategy that makes `Trainer.fit` elastic."""

from importlib.util import find_spec

if find_spec("lightning") is None:
    raise ModuleNotFoundError(
        "shoal.lightning needs Lightning. In shoal's directory: pip install '.[lightning]'",
        name="lightning",
    )

from shoal.lightning.strategy import ElasticStrategy

__all__ = ["ElasticStrategy"]
