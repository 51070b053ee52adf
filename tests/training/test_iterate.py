"""What `iterate` promises to the functions that it calls, in one process."""

import collections
import weakref

import ml_dtypes
import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import shoal
from shoal.errors import InvalidArgument, Mismatch

Pair = collections.namedtuple("Pair", "left right")


def run(state=0, **overrides):
    defaults = {
        "partitions": 5,
        "load": lambda partition: partition,
        "map": lambda state, data: data,
        "update": lambda state, total: total,
        "iterations": 1,
    }
    return shoal.iterate(state, **defaults | overrides)


def test_nested_state_comes_back_as_it_went_in():
    state = {
        "z": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        "a": [1, 2.5, True, 1j, None, "name", 2**100, np.float32(3)],
        7: Pair(np.arange(3, dtype=">i2"), (np.zeros((0, 2)), np.array(4, ml_dtypes.bfloat16))),
    }
    result = run(state, update=lambda state, total: state).state
    assert list(result) == ["z", "a", 7]
    assert result["z"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert result["a"] == state["a"]
    assert [type(item) for item in result["a"]] == [type(item) for item in state["a"]]
    assert isinstance(result[7], Pair)
    assert result[7].left.tolist() == [0, 1, 2]
    assert result[7].right[0].shape == (0, 2)
    assert result[7].right[1].dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize(("operation", "total"), [("sum", 10), ("min", 0), ("max", 4)])
def test_built_in_reductions_cover_every_leaf(operation, total):
    def value(state, data):
        items = [("n", data), ("v", (np.full(2, data, np.int8), float(data)))]
        return dict(items if data % 2 else reversed(items))

    result = run(map=value, reduce=operation).state
    assert (result["n"], result["v"][0].tolist(), result["v"][1]) == (total, [total] * 2, total)


def test_a_sum_counts_bools():
    result = run(map=lambda state, data: (data > 1, np.array([True, data > 3]))).state
    assert (result[0], result[1].tolist()) == (3, [5, 1])


def test_a_reducer_sees_partitions_in_order_and_may_change_shapes():
    result = run(map=lambda s, data: np.full(data, data), reduce=lambda a, b: np.append(a, b))
    assert result.state.tolist() == [1, 2, 2, 3, 3, 3, 4, 4, 4, 4]


def test_a_map_may_return_its_data_or_one_buffer_again_and_again():
    buffer, data = np.zeros(2), np.ones(2)

    def reuse(state, partition):
        buffer[:] = partition
        return buffer, data

    result = run(map=reuse, iterations=3).state
    assert (result[0].tolist(), result[1].tolist(), data.tolist()) == ([10, 10], [5, 5], [1, 1])


def test_arrays_that_a_function_keeps_never_change():
    kept = []

    def update(state, total):
        kept.append((state, total))
        return state + 1

    run(np.zeros(3), map=lambda state, data: state, update=update, iterations=50)
    assert [(state[0], total[0]) for state, total in kept] == [(i, 5 * i) for i in range(50)]


def test_the_state_is_read_only_in_map_and_the_callers_own_is_left_alone():
    initial = np.zeros(2)
    with pytest.raises(ValueError, match="read-only"):
        run(initial, map=lambda state, data: state.fill(1))
    result = run(initial, update=lambda state, total: state.__iadd__(total), iterations=2)
    result.state[0] = -1
    assert (result.state.tolist(), initial.tolist()) == ([-1, 20], [0, 0])


def test_done_ends_the_call_and_zero_iterations_do_nothing():
    def update(state, total):
        return shoal.Done("over") if state == 3 else state + 1

    assert run(update=update, iterations=None) == shoal.Result("over", 4, True)
    assert run(9, iterations=0) == shoal.Result(9, 0, True)


def draws(seed):
    seen = {}

    def record(*_):
        context = shoal.current()
        assert (context.iteration, context.partition) not in seen
        seen[context.iteration, context.partition] = context.rng.random(), context.rng.random()
        return 0

    run(partitions=2, load=record, map=record, update=record, iterations=2, seed=seed)
    return seen


def test_current_tells_where_and_has_a_generator_for_just_that_place():
    seen = draws(seed=1)
    assert set(seen) == {(i, p) for i in (None, 0, 1) for p in (None, 0, 1)} - {(None, None)}
    assert len({number for pair in seen.values() for number in pair}) == 2 * len(seen)
    assert seen == draws(seed=1) != draws(seed=2)
    with pytest.raises(InvalidArgument, match="only inside"):
        shoal.current()


def test_threads_are_fixed_inside_and_restored_after():
    def pool_size(*_):
        return max(pool["num_threads"] for pool in threadpool_info())

    with threadpool_limits(2):
        assert run(map=pool_size, reduce="max").state == 1
        assert pool_size() == 2
    with threadpool_limits(1):
        assert run(map=pool_size, reduce="max", threads=2).state == 2


def test_an_exception_keeps_its_type_and_gains_its_place():
    with pytest.raises(ZeroDivisionError) as caught:
        run(map=lambda state, data: 1 / (data - 3))
    assert caught.value.__notes__ == ["shoal: raised by map for partition 3 in iteration 0"]


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"g": np.zeros(1)}, r"\['g'\] is float64 of shape \(2,\) for partition 0 but .*\(1,\)"),
        ({"g": np.zeros(2, np.float32)}, "float64 .* partition 0 but float32 .* partition 1"),
        ({"h": np.zeros(2)}, "partition 0 but nothing for partition 1"),
        ([np.zeros(2)], "a dict for partition 0 but a list for partition 1"),
    ],
)
def test_values_that_differ_are_refused_naming_both(odd, words):
    with pytest.raises(Mismatch, match=words):
        run(map=lambda state, data: odd if data == 1 else {"g": np.zeros(2)})


def endless():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"partitions": 0}, "partitions must be a whole number from 1"),
        ({"partitions": 2.0}, "partitions must be"),
        ({"iterations": -1}, "iterations must be"),
        ({"chunk_bytes": 0}, "chunk_bytes must be"),
        ({"checkpoint_every": float("nan")}, "checkpoint_every must be"),
        ({"reduce": "mean"}, "reduce must be 'sum'"),
        ({"load": [1]}, "load must be a function"),
        ({"state": {1}}, "the state holds a set"),
        ({"state": np.array(["a"])}, "Only numeric"),
        ({"state": {object(): 1}}, "dict key"),
        ({"state": endless()}, "contains itself"),
        ({"map": lambda state, data: None}, "map returned None"),
        ({"map": lambda state, data: 2**70}, "up to 64 bits"),
        ({"update": lambda state, total: None}, "update returned None"),
        ({"map": lambda state, data: run()}, "from inside"),
    ],
)
def test_bad_arguments_are_named(overrides, words):
    with pytest.raises(InvalidArgument, match=words):
        run(**overrides)


def test_cpu_tensors_may_be_bfloat16_or_require_gradients():
    torch = pytest.importorskip("torch")
    weight = torch.ones(2, requires_grad=True)
    loss, half = run(map=lambda s, data: ((weight * data).sum(), weight.bfloat16())).state
    assert (loss, half.dtype, half.tolist()) == (20, ml_dtypes.bfloat16, [5, 5])
    with pytest.raises(InvalidArgument, match="partition 0 holds a Tensor that NumPy cannot read"):
        run(map=lambda state, data: torch.ones(2, device="meta"))


def _in_place(state, kept):
    state["a"] += 1
    state["n"] += 1
    return state


def _kept_and_changed_later(state, kept):
    for earlier in kept:
        earlier[:] = -1
    kept.append(state["a"])
    return _in_place(state, [])


def _swapped(state, kept):
    return {"a": state["b"] + 1, "b": state["a"], "n": state["n"]}


def _reversed(state, kept):
    state["a"][0] += 1
    return state | {"a": state["a"][::-1]}


@pytest.mark.parametrize("change", [_in_place, _kept_and_changed_later, _swapped, _reversed])
def test_a_large_state_may_be_changed_in_place_in_any_way(change):
    def first():
        return {"a": np.arange(50_000.0), "b": np.zeros(50_000), "n": 0}

    expected, kept = first(), []
    for _ in range(3):
        expected = {key: np.copy(value) for key, value in change(expected, []).items()}
    state = run(first(), update=lambda state, _: change(state, kept), iterations=3).state
    for array in kept:
        array[:] = -2
    np.testing.assert_equal(state, expected)


@pytest.mark.parametrize("kind", ["fresh", "reused", "a view", "weakly kept", "bool"])
def test_a_large_value_is_summed_without_harm_to_arrays_that_map_keeps(kind):
    kept = np.zeros(400_000, bool if kind == "bool" else float)

    cache = weakref.WeakValueDictionary()

    def mapper(state, partition):
        kept[:] = partition
        if kind == "weakly kept":
            return cache.setdefault(0, np.full_like(kept, 2))
        return {"reused": kept, "a view": kept[:]}.get(kind, kept.copy())

    def update(state, total):
        assert total.ctypes.data % 64 == 0
        return total

    assert set(run(map=mapper, update=update).state) == {4 if kind == "bool" else 10}
    assert set(kept) == {1 if kind == "bool" else 4}
