"""Browser tests of the refresh: clicks, selections and fields survive it, and notices are seen."""

import re
import resource
from itertools import count

import pytest
from playwright.sync_api import expect
from support.browser import PHONE, refresh
from support.cluster import cluster_up

import shoal


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with cluster_up(tmp_path_factory.mktemp("cluster"), "[nodes.n]\ncpus = 4") as cluster:
        for _ in range(40):
            cluster.submit("true", hold=True)
        yield cluster


def scroll_to_the_end(page):
    page.evaluate("scrollTo(0, document.documentElement.scrollHeight)")
    assert page.evaluate("scrollY") > 500


def test_a_click_reaches_its_link_though_the_row_moves_between_press_and_release(cluster, visit):
    first, second = (cluster.submit("true", hold=True, name=f"click-{n}") for n in (1, 2))
    page = visit("/jobs?q=click")
    page.get_by_role("link", name="click-2").hover()
    page.mouse.down()
    cluster.client.cancel(first)
    # A second refresh is answered only after the first has had its chance to change the page.
    for _ in range(2):
        with page.expect_request_finished(lambda request: "q=click" in request.url):
            page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    page.mouse.up()
    expect(page).to_have_url(re.compile(f"/jobs/{second}$"))


def test_a_link_keeps_its_job_and_its_focus_when_the_rows_above_it_go(cluster, visit):
    first, second = (cluster.submit("true", hold=True, name=f"focus-{n}") for n in (1, 2))
    page = visit("/jobs?q=focus")
    page.get_by_role("link", name="focus-2").focus()
    cluster.client.cancel(first)
    refresh(page)
    expect(page.locator("#finished")).to_contain_text("focus-1")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile(f"/jobs/{second}$"))


def test_a_card_with_selected_text_says_that_it_is_paused_and_the_others_go_on(cluster, visit):
    page = visit("/")
    page.locator("#nodes .note").select_text()
    cluster.client.drain("n")
    cluster.submit("true")
    refresh(page)
    expect(page.get_by_role("status")).to_contain_text("paused")
    expect(page.get_by_role("status")).to_be_in_viewport()
    assert page.evaluate("getSelection().toString()") == "127.0.0.1"
    assert "drained" not in page.locator("#nodes").inner_text()
    waiting = sum(job.state == "queued" for job in cluster.client.jobs())
    assert f"{waiting} waiting" in page.locator("#jobs h2").inner_text()

    page.get_by_role("button", name="Continue").click()
    assert "drained" in page.locator("#nodes").inner_text()
    expect(page.get_by_role("status")).to_be_hidden()
    cluster.client.resume("n")


def test_what_is_open_typed_or_kept_by_a_script_survives_a_refresh(visit):
    def serve(route):
        number = next(versions)
        card = f"""<main><div id="card" data-live><p>version {number}</p>
            <details><summary>More</summary><input value="{number}"></details>
            <div id="plot" data-keep>plot {number}</div></div>"""
        route.fulfill(response=empty, body=empty.text().replace("<main>", card))

    page, versions = visit("/nodes"), count()
    empty = page.request.get("/notices")
    page.route("**/card", serve)
    page.goto("/card")
    page.get_by_text("More").click()
    page.get_by_role("textbox").fill("typed")
    page.get_by_role("textbox").blur()
    refresh(page)
    expect(page.locator("#card p")).not_to_have_text("version 0")
    expect(page.get_by_role("textbox")).to_have_value("typed")
    expect(page.locator("#plot")).to_have_text("plot 0")


def test_a_database_that_cannot_be_written_gives_a_notice_in_view(cluster, visit):
    page = visit("/jobs", viewport=PHONE)
    scroll_to_the_end(page)
    pid = cluster.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (4000, limits[1]))
    try:
        with pytest.raises(shoal.ShoalError, match="database"):
            cluster.submit("true")
        refresh(page)
        expect(page.get_by_role("alert")).to_contain_text("wait for the disk")
        expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    finally:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)
    cluster.submit("true", hold=True)
    refresh(page)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_page_leads_to_the_sign_in_once_its_token_is_revoked(cluster, visit):
    page = visit("/nodes", user="leaver")
    cluster.client.revoke_tokens("leaver")
    expect(page.get_by_label("Token")).to_be_visible()


def test_a_stopped_controller_gives_a_notice_in_view_also_on_a_page_that_never_changes(
    cluster, visit
):
    pages = [visit("/jobs"), visit("/docs")]
    for page in pages:
        scroll_to_the_end(page)
    cluster.stop()
    for page in pages:
        expect(page.get_by_role("alert")).to_contain_text("not answering")
        expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    cluster.start()
    for page in pages:
        expect(page.get_by_role("alert")).to_be_hidden()
