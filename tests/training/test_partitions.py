"""The assignment of partitions to workers, and the cache of loaded partitions."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.collective.algorithms.reduction_order import plan_reduction
from shoal.training.partitions import PartitionCache, assign, home_blocks

seeded = settings(derandomize=True, deadline=None, database=None)


@seeded
@given(st.data(), st.integers(1, 40), st.integers(1, 9))
def test_shares_are_even_whatever_is_loaded(data, count, workers):
    loaded = [data.draw(st.sets(st.integers(0, count - 1))) for _ in range(workers)]
    shares = Counter(assign(count, loaded, avoid_loads=False))
    assert set(shares) <= set(range(workers))
    assert all(count // workers <= shares[w] <= -(-count // workers) for w in range(workers))


@seeded
@given(st.data(), st.integers(1, 40), st.integers(2, 9))
def test_after_a_death_survivors_keep_theirs_and_the_replacement_needs_no_other(
    data, count, workers
):
    loaded = [set(block) for block in home_blocks(count, workers)]
    dead = data.draw(st.integers(0, workers - 1))
    home = loaded.pop(dead)
    for partition, owner in enumerate(assign(count, loaded, avoid_loads=True)):
        assert partition in loaded[owner] or partition in home
        loaded[owner].add(partition)
    loaded.insert(dead, home)
    owners = assign(count, loaded, avoid_loads=False)
    assert all(partition in loaded[owner] for partition, owner in enumerate(owners))


@pytest.mark.parametrize("count", [8, 13, 1000])
@pytest.mark.parametrize("workers", [2, 4, 8])
def test_with_a_power_of_two_workers_each_owns_one_subtree(count, workers):
    owners = assign(count, [[]] * workers, avoid_loads=False)
    assert [len(plan_reduction(owners, rank).subtrees) for rank in range(workers)] == [1] * workers


def test_the_cache_drops_only_what_exceeds_its_capacity():
    cache = PartitionCache(str, seed=0, capacity=3)
    for partition in (0, 1, 2):
        cache.get(partition)
    cache.evict_for({2})
    assert cache.loaded == [0, 1, 2]
    cache.evict_for({2, 3})
    assert cache.loaded == [1, 2]
