"""The list of job options, and its agreement with the command line and with `Client.submit`."""

import inspect
import shlex

import pytest

from shoal import Client
from shoal.cli.app import app
from shoal.submit.options import JOB_OPTIONS
from shoal.submit.submission import describe_job

# For each option, its flag with a value other than the default, and the same as a keyword's value.
EXAMPLES = {
    "workers": ("-n 2:4", (2, 4)),
    "mode": ("--mode independent", "independent"),
    "cpus": ("--cpus 0.5", 0.5),
    "memory": ("--memory 1G", 1 << 30),
    "gpus": ("--gpus 2", 2),
    "queue": ("--queue a.b", "a.b"),
    "node_label": ("--node-label x", "x"),
    "priority": ("--priority -3", -3),
    "name": ("--name two", "two"),
    "time_limit": ("--time-limit 2m", 120),
    "env": ("--env A=b=c --env B=", {"A": "b=c", "B": ""}),
    "max_restarts": ("--max-restarts 5", 5),
    "on_time_limit": ("--on-time-limit=requeue", "requeue"),
    "grace": ("--grace=2m", 120),
    "notice_signal": ("--notice-signal=USR1", 10),
    "resume": ("--resume 12", 12),
    "nodes": ("--nodes 1", 1),
    "array": ("--array 0-9%2", "0-9%2"),
    "after": ("--after 3 --after 4_1", [3, "4_1"]),
    "after_any": ("--after-any 12", "12"),
    "after_failure": ("--after-failure 12", 12),
    "hold": ("--hold", True),
    "output": ("--output logs/{job}.txt", "logs/{job}.txt"),
    "no_local_rank": ("--no-local-rank", True),
}


def test_client_submit_takes_every_option_with_its_default():
    parameters = inspect.signature(Client.submit).parameters.values()
    keywords = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
    # The flag has no default of its own, so that `-n 1 --nodes 2` can be refused.
    released = {"workers": 1, "ship": None}
    assert keywords == {option.name: option.default for option in JOB_OPTIONS} | released


@pytest.mark.parametrize("name", [option.name for option in JOB_OPTIONS])
def test_a_flag_and_its_keyword_change_the_job_in_the_same_way(monkeypatch, name):
    flags, value = EXAMPLES[name]
    sent = []
    monkeypatch.setattr("shoal.client.remote.RemoteJobs.submit", lambda _, spec: sent.append(spec))
    app.main(["submit", *shlex.split(flags), "true"], standalone_mode=False)
    Client().submit(["true"], **{name: value})
    from_flag, from_keyword = sent
    assert from_flag == from_keyword != describe_job(["true"])


def test_an_unknown_option_is_not_ignored():
    with pytest.raises(TypeError, match="unknown job options: gpu"):
        describe_job(["true"], gpu=1)
