"""Hooks for the whole suite, which let CI turn an unexpected skip into a failure."""

import os
import re
import signal
import sys
from importlib.util import find_spec

import pytest

pytest.register_assert_rewrite("support")

# A shell's background job ignores SIGINT, and so would the programs to which tests send Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

# `make test-floors` has neither framework. Their own names would find these tests' directories.
_INSTALLED_WITH = {"lightning": "lightning_utilities", "transformers": "tokenizers"}
collect_ignore = [tests for tests, module in _INSTALLED_WITH.items() if not find_spec(module)]
sys.modules.update(dict.fromkeys(collect_ignore))  # so that importing one fails


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _unless_it_must_run((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _unless_it_must_run((yield))


def _unless_it_must_run(report):
    """Turn a skip into a failure if SHOAL_TESTS_MAY_SKIP is set and does not match its reason."""
    pattern = os.environ.get("SHOAL_TESTS_MAY_SKIP", "")
    is_skip = report.skipped and not hasattr(report, "wasxfail")
    if is_skip and not re.search(pattern, report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"it may not skip here: {report.longrepr[2]}"
    return report
