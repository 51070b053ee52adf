"""Tests of the matching of a step's shares to workers."""

import itertools
import random

from shoal.lifecycle.shares import _match


def test_shares_take_their_first_free_choice():
    assert _match([[2, 0], [2, 1, 0], [0]]) == [2, 1, 0]


def test_a_matching_is_found_exactly_when_one_exists():
    rng, outcomes = random.Random(0), set()
    for _ in range(500):
        candidates = [rng.sample(range(5), rng.randint(0, 3)) for _ in range(rng.randint(1, 5))]
        valid = [
            list(slots) for slots in itertools.product(*candidates) if len(set(slots)) == len(slots)
        ]
        assert _match(candidates) in (valid or [None])
        outcomes.add(bool(valid))
    assert outcomes == {True, False}
