"""The exact result of `iterate` depends on the number of partitions, and not on the workers."""

import subprocess
import sys
from functools import reduce
from pathlib import Path
from textwrap import dedent

import numpy as np
import pytest
from support.cli import shoal_run
from support.trainer import spread_values

PARTITIONS = (1, 2, 7, 16)
CHUNKS = (None, 100, 4096)
SIZE = 3001
SMALL = 100  # few enough to travel inside a message

SCRIPT = f"""
import os, sys
import numpy as np
import shoal
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from support.trainer import spread_values

results = {{}}
for partitions in {PARTITIONS}:
    for chunk in [*{CHUNKS}, "reducer", "small"]:
        size = {SMALL} if chunk == "small" else {SIZE}
        ways = {{"reducer": {{"reduce": np.add}}, "small": {{}}}}
        result = shoal.iterate(
            np.ones(size, np.float32), partitions=partitions, iterations=3,
            load=lambda partition: spread_values(partition, {SIZE})[:size],
            map=lambda state, data: state * data,
            update=lambda state, total: total / (1 + np.abs(total)),
            **ways.get(chunk, {{"chunk_bytes": chunk}}),
        )
        results[f"{{partitions}} {{chunk}}"] = result.state
np.savez(f"{{os.getpid()}}.npz", **results)
"""


def by_halves(values):
    middle = (len(values) + 1) // 2
    return (
        values[0] if len(values) == 1 else by_halves(values[:middle]) + by_halves(values[middle:])
    )


def expected(partitions, add=by_halves):
    state = np.ones(SIZE, np.float32)
    for _ in range(3):
        total = add([state * spread_values(partition, SIZE) for partition in range(partitions)])
        state = total / (1 + np.abs(total))
    return state


def assert_all_match_the_tree_order(directory, processes):
    files = list(directory.glob("*.npz"))
    assert len(files) == processes
    for file in files:
        with np.load(file) as results:
            assert len(results) == len(PARTITIONS) * (len(CHUNKS) + 2)
            for name, state in results.items():
                size = SMALL if "small" in name else SIZE
                assert state.tobytes() == expected(int(name.split()[0]))[:size].tobytes(), name


@pytest.mark.parametrize("partitions", [7, 16])
def test_another_order_of_sums_gives_other_bits(partitions):
    def left_to_right(values):
        return reduce(np.add, values)

    def three_workers_first(values):
        return left_to_right([left_to_right(part) for part in np.array_split(values, 3)])

    for add in (left_to_right, three_workers_first):
        other = expected(partitions, add)
        assert other.tobytes() != expected(partitions).tobytes()
        np.testing.assert_allclose(other, expected(partitions), atol=1e-2)


def test_plain_python(tmp_path):
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, check=True)
    assert_all_match_the_tree_order(tmp_path, 1)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("workers", [1, 2, 3, 5, 9])
def test_any_number_of_workers(tmp_path, workers, transport):
    flags = ["-n", f"{workers}:{workers}", "--env", f"SHOAL_TRANSPORT={transport}"]
    run = shoal_run(*flags, "--", sys.executable, "-c", SCRIPT, cwd=tmp_path)
    assert run.code == 0, run
    assert_all_match_the_tree_order(tmp_path, workers)


@pytest.mark.parametrize("mode", ["gang", "independent"])
def test_the_other_modes(tmp_path, mode):
    run = shoal_run("-n", 2, "--mode", mode, "--", sys.executable, "-c", SCRIPT, cwd=tmp_path)
    assert run.code == 0, run
    assert_all_match_the_tree_order(tmp_path, 2)


def run_on_two(directory, script):
    run = shoal_run("-n", "2:2", "--", sys.executable, "-c", dedent(script), cwd=directory)
    assert run.code == 0, run


def test_nans_of_either_sign_sum_to_one_nan_however_the_arrays_are_cut(tmp_path):
    script = """
        import numpy as np, shoal
        def nans(sign):
            return [np.array([1.0, *[np.copysign(np.nan, sign)] * 66], t) for t in "fdFD"]
        for chunk in (None, 4, 100):
            total = shoal.iterate(0, partitions=2, load=int, map=lambda s, p: nans(p - 0.5),
                                  update=lambda s, t: t, iterations=1, chunk_bytes=chunk).state
            for array in total:
                assert array.tobytes() == np.array([2, *[np.nan] * 66], array.dtype).tobytes()
    """
    run_on_two(tmp_path, script)


def test_a_named_tuple_that_only_the_leader_makes_has_its_class_everywhere(tmp_path):
    script = """
        import collections, shoal
        class Model(collections.namedtuple("Model", "weight")):
            def predict(self):
                return 2 * self.weight
        result = shoal.iterate(None, partitions=2, load=int, iterations=3,
                               map=lambda s, p: s.predict() if s else 1,
                               update=lambda s, total: Model(total))
        assert type(result.state) is Model and result.state.weight == 32
    """
    run_on_two(tmp_path, script)
