"""A Playwright page in the system's Chromium, set up so that it can reach only this machine."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright
from support.cli import TIMEOUT

PHONE = {"width": 375, "height": 700}
_FLAGS = [
    "--disable-background-networking",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("chromium is not installed")
    expect.set_options(timeout=TIMEOUT * 1000)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=_FLAGS) as browser,
    ):
        yield browser


@contextmanager
def browser_page(**options):
    with chromium() as browser:
        page = browser.new_page(**options)
        page.set_default_timeout(TIMEOUT * 1000)
        yield page


@contextmanager
def dashboard_page(browser, cluster, path="/", token=None, **options):
    """Yield a page of the dashboard, signed in with `token` or else as the admin.

    A dialog, a script's error, a breach of the CSP or a request to another host fails the test.
    """
    surprises = []
    with browser.new_context(base_url=cluster.address, **options) as context:
        context.set_default_timeout(TIMEOUT * 1000)
        context.request.post("/sign-in", form={"token": token or cluster.token}, max_redirects=0)
        page = context.new_page()
        page.on("dialog", lambda dialog: (surprises.append(dialog.message), dialog.dismiss()))
        page.on("pageerror", lambda error: surprises.append(error))
        page.on("console", lambda line: "Policy" in line.text and surprises.append(line.text))
        page.on("request", lambda r: r.url.startswith(cluster.address) or surprises.append(r.url))
        page.goto(path)
        yield page
    assert not surprises


def refresh(page):
    """Make the page refresh now, as when its tab comes back into view, and wait until it has."""
    page.evaluate(
        """() => new Promise((done) => {
          document.addEventListener("shoal:refreshed", () => done(), { once: true });
          document.dispatchEvent(new Event("visibilitychange"));
        })"""
    )


def overflow(page):
    """Return by how many pixels the page is wider than its window."""
    return page.evaluate("document.documentElement.scrollWidth - innerWidth")
