"""A script that resumes `iterate` from a checkpoint with every kind of value, and checks them.

A checkpoint stores a tag for each part of the state, and a phrase that describes each part of the
initial state, such as "a Python int". It is refused or misread if either changes.
"""

from collections import Counter, OrderedDict, namedtuple

import numpy as np

import shoal

Point = namedtuple("Point", "x y")
DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"


def state(n):
    """A state whose values all follow from `n`. The checkpoint has that of 3."""
    dtypes = [*DTYPES.split(), "complex64", "complex128"]
    return {
        "arrays": {dtype: (np.arange(6).reshape(2, 3) * n).astype(dtype) for dtype in dtypes},
        "scalar": np.float32(n / 2),
        "python": [n > 0, n, n / 4, n * 1j],
        "constants": (None, f"text {n}", 2**70 + n),
        "ordered": OrderedDict(b=n, a=-n),
        "counter": Counter({"word": n, 7: 2 * n}),
        "point": Point(n, n + 0.5),
    }


if __name__ == "__main__":
    functions = {"load": int, "map": lambda old, data: data, "update": lambda old, total: old}
    result = shoal.iterate(
        state(0), partitions=2, seed=7, iterations=4, checkpoint=".", **functions
    )
    # The text shows every type and dtype, which equality would not.
    assert (result.iterations, repr(result.state)) == (4, repr(state(3))), result
    assert type(result.state["point"]) is Point
