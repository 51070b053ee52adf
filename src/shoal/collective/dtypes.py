"""The numeric dtypes that collectives support, looked up by name. They include bfloat16."""

from functools import cache
from typing import Any

import numpy as np

BFLOAT16 = "bfloat16"
NAMES = frozenset([BFLOAT16, *(np.dtype(code).name for code in "?bBhHiIlLefdgFDG")])


@cache
def dtype_named(name: str) -> np.dtype[Any]:
    if name not in NAMES:
        raise ValueError(f"{name!r} is not a numeric type")
    if name == BFLOAT16:
        # Importing this takes longer than all the rest of a worker's start, so only its users pay.
        import ml_dtypes

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return np.dtype(name)
