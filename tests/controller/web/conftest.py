"""Fixtures for tests of the dashboard in a browser. Each module has a `cluster` of its own."""

from contextlib import ExitStack

import pytest


@pytest.fixture(scope="module")
def browser():
    # Playwright keeps an event loop running in this thread, so it must not outlive the module.
    from support.browser import chromium

    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser, cluster):
    """Return a function that opens a path of the dashboard, as the admin or as `user`."""
    from support.browser import dashboard_page

    with ExitStack() as stack:

        def visit(path="/", user=None, **options):
            token = user and cluster.client.add_token(user)
            return stack.enter_context(dashboard_page(browser, cluster, path, token, **options))

        yield visit
