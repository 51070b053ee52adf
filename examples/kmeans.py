"""k-means on points that each partition draws for itself, until the centres stop moving.

python examples/kmeans.py                       one process
shoal run -n 2:4 -- python examples/kmeans.py   up to four, with bitwise identical results
"""

import numpy as np

import shoal

TRUE_CENTRES = np.array([[-4.0, 0.0], [0.0, 5.0], [4.0, 0.0]])
POINTS_PER_PARTITION = 5_000


def load(partition):
    rng = np.random.default_rng(partition)
    return rng.normal(rng.choice(TRUE_CENTRES, POINTS_PER_PARTITION))


def assign(centres, points):
    nearest = np.linalg.norm(points[:, None] - centres, axis=2).argmin(axis=1)
    belongs = nearest == np.arange(len(centres))[:, None]
    return {"sums": belongs @ points, "counts": belongs.sum(axis=1, keepdims=True)}


def move(centres, total):
    # A centre that has no points stays where it is.
    moved = np.divide(total["sums"], total["counts"], out=centres.copy(), where=total["counts"] > 0)
    return shoal.Done(moved) if np.array_equal(moved, centres) else moved


if __name__ == "__main__":
    start = np.array([[-1.0, 0.0], [0.0, 0.0], [1.0, 0.0]])
    result = shoal.iterate(start, partitions=12, load=load, map=assign, update=move, iterations=100)
    if result.is_leader:
        print(f"stopped after {result.iterations} iterations")
        for x, y in result.state:
            print(f"centre {x} {y}")
