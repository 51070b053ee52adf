"""Building a JobSpec from job options: the defaults of each mode, and refused values."""

import math

import pytest

from shoal.errors import InvalidArgument
from shoal.records.jobs import Mode
from shoal.submit.submission import describe_job


@pytest.mark.parametrize(
    ("flags", "mode", "workers", "restarts"),
    [
        ({"workers": "4"}, Mode.GANG, (4, 4), 0),
        ({"workers": "4:4"}, Mode.ELASTIC, (4, 4), 3),
        ({"workers": (2, 8), "max_restarts": 0}, Mode.ELASTIC, (2, 8), 0),
        ({"workers": 3, "mode": "independent"}, Mode.INDEPENDENT, (3, 3), 0),
    ],
)
def test_defaults_follow_the_mode(flags, mode, workers, restarts):
    spec = describe_job(["true"], **flags)
    assert (spec.mode, spec.max_restarts) == (mode, restarts)
    assert (spec.min_workers, spec.max_workers) == workers


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"workers": "-1"}, "at least 1 worker"),
        ({"workers": "2:"}, "MIN:MAX"),
        ({"workers": 10**6}, "at most 10000"),
        ({"workers": "1:2", "mode": "gang"}, "only --mode elastic"),
        ({"mode": "fast"}, "gang, elastic, independent"),
        ({"cpus": 0}, "--cpus"),
        ({"cpus": math.nan}, "cpus"),
        ({"cpus": 1e308}, "cpus"),
        ({"gpus": -1}, "negative"),
        ({"gpus": 10**10}, "1024 GPUs"),
        ({"memory": "512"}, "needs a unit"),
        ({"time_limit": "0"}, "above zero"),
        ({"time_limit": math.nan}, "above zero"),
        ({"max_restarts": -1}, "0 or more"),
        ({"env": {"A": "\0"}}, "NUL"),
    ],
    ids=str,
)
def test_bad_settings_are_refused(flags, words):
    with pytest.raises(InvalidArgument, match=words):
        describe_job(["true"], **flags)
