"""The setting, and the refusals of run_as_user that need no account to show."""

import asyncio
import os

import pytest
from msgspec.structs import replace
from support.cli import wait_until

from shoal.config import load_config
from shoal.controller.embedded import embed
from shoal.controller.sessions.owners import require_account
from shoal.errors import ConfigError, JobRejected
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources
from shoal.submit.submission import describe_job


def test_the_setting_is_off_unless_given_and_a_misspelling_is_refused(tmp_path):
    def load(text):
        (path := tmp_path / "cluster.toml").write_text(text)
        return load_config(path).policy.run_as_user

    assert (load("[security]"), load("[security]\nrun_as_user = true")) == (False, True)
    with pytest.raises(ConfigError, match="Did you mean run_as_user"):
        load("[security]\nrun_as_users = true")


def test_the_controller_refuses_only_what_it_can_know_of_other_machines(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    asyncio.run(require_account("known-elsewhere", nodes_are_local=False))
    with pytest.raises(JobRejected, match="no job may run as root"):
        asyncio.run(require_account("root", nodes_are_local=False))
    with pytest.raises(JobRejected, match="runs as uid 1000 and not as root"):
        asyncio.run(require_account("known-elsewhere", nodes_are_local=True))


def test_an_agent_of_an_earlier_release_is_given_no_job(tmp_path):
    with embed([NodeSpec(name="n", resources=Resources.of(1))]) as jobs:
        first = jobs.submit(describe_job(["sleep", "600"]))
        second = jobs.submit(describe_job(["touch", tmp_path / "ran"]))
        wait_until(lambda: [worker for worker in jobs.status(first).workers if worker.pid])
        jobs._controller.node_tracker.nodes["n"].changes_user = False
        state = jobs._controller.committer.cluster.scheduler._state
        state.policy = replace(state.policy, run_as_user=True)
        jobs.cancel(first)
        wait_until(lambda: jobs.status(second).state.is_final)
        assert "for run_as_user, the agent of node n is of an earlier" in jobs.status(second).reason
    assert not (tmp_path / "ran").exists()
