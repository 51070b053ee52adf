"""Runs the tests of run_as_user, each file in a mount namespace that has accounts of its own."""

from pathlib import Path

import pytest
from support.accounts import run_with_accounts

pytestmark = pytest.mark.timeout(600)


def test_jobs_under_their_owners_accounts():
    run_with_accounts(Path(__file__).with_name("inside_accounts.py"))


@pytest.mark.long
def test_faults_and_refusals():
    run_with_accounts(Path(__file__).with_name("inside_account_faults.py"))


@pytest.mark.long
@pytest.mark.ray
def test_on_ray(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    run_with_accounts(Path(__file__).with_name("inside_accounts_on_ray.py"))


@pytest.mark.long
@pytest.mark.ray
def test_with_a_head_of_shoals_own_and_the_socket():
    run_with_accounts(Path(__file__).with_name("inside_accounts_joined.py"))
