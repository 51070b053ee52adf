"""Browser tests of the Overview, the Jobs page and the nodes' pages."""

import re

import pytest
from playwright.sync_api import expect
from support.browser import PHONE, overflow, refresh
from support.cli import wait_until
from support.cluster import cluster_up

LONG = "W" * 60
CONFIG = f"""
    [queues.default]
    [queues.{LONG}.{LONG}]
    [nodes.a]
    cpus = 4
    label = "a"
    [nodes.{LONG}]
    cpus = 2
    label = "{LONG}"
    [nodes.spare]
    cpus = 1
    count = 11
"""
MARKUP = '"><img src=x onerror=alert(1)>'
# The text of every element that is cut off by the window, or by a box that scrolls sideways.
OUT_OF_SIGHT = """() => [...document.querySelectorAll("header *, main *")]
    .filter((each) => !each.closest("pre, svg") && each.getBoundingClientRect().right > innerWidth)
    .map((each) => each.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with cluster_up(tmp_path_factory.mktemp("cluster"), CONFIG) as cluster:
        ana = cluster.client_of("ana")
        for number in range(1, 151):
            cluster.submit("true", client=ana, hold=True, name=f"Trial-{number}")
        for number in range(3):
            ana.cancel(cluster.submit("true", client=ana, hold=True, name=f"dropped-{number}"))
        yield cluster


def ids(page, section):
    return page.locator(f"#{section} td:first-child").all_inner_texts()


def numbers(first, last):
    return [str(number) for number in range(first, last + 1)]


def search(page, text):
    page.get_by_label("Search").fill(text)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def follow(page, name):
    with page.expect_navigation():
        page.get_by_role("link", name=name, exact=True).first.click()


def test_the_overview_counts_what_it_leaves_out_and_leads_to_it(cluster, visit):
    waiting = sum(job.state == "queued" for job in cluster.client.jobs())
    page = visit("/")
    expect(page.locator("#jobs h2")).to_contain_text(f"{waiting} waiting")
    expect(page.locator("#nodes .more")).to_have_text("Not shown: 1 node")
    expect(page.locator("#jobs .more")).to_contain_text(re.compile(r"\d+ finished"))
    follow(page, f"{waiting - 12} waiting")
    expect(page.locator("#waiting")).to_contain_text(f"1\N{EN DASH}100 of {waiting}")


def test_a_late_job_among_150_is_reached_by_pages_that_keep_the_filters(visit):
    page = visit("/jobs?q=trial", user="ana")
    follow(page, "Only mine")
    assert ids(page, "waiting") == numbers(1, 100)
    follow(page, "Next")
    assert ids(page, "waiting") == numbers(101, 150)
    expect(page.locator("#waiting")).to_contain_text("101\N{EN DASH}150 of 150")
    expect(page.get_by_label("User")).to_have_value("ana")
    follow(page, "Previous")
    assert ids(page, "waiting") == numbers(1, 100)
    page.goto("/jobs?q=trial&skip=5000")
    assert ids(page, "waiting") == numbers(101, 150)


def test_jobs_are_found_by_a_part_of_their_name_or_by_their_id(visit):
    page = visit("/jobs", user="eve")
    search(page, " trial-14 ")
    assert ids(page, "jobs") == ["14", *numbers(140, 149)]
    search(page, "DROPPED")
    assert ids(page, "finished") == ["153", "152", "151"]
    search(page, "152")
    assert ids(page, "jobs") == ["152"]
    for text in "%", "9" * 40, MARKUP:
        search(page, text)
        expect(page.locator("#jobs")).to_have_text("No job matches.")
        expect(page.get_by_label("Search")).to_have_value(text)


def test_a_search_tells_another_user_nothing_of_a_command(cluster, visit):
    jobs = [cluster.client.submit([f"KEY={key} run"], hold=True) for key in ("named", "hunter2")]
    page = visit("/jobs?q=named", user="eve")
    assert ids(page, "jobs") == jobs  # both are shown as "(unnamed)"
    search(page, "hunter")
    expect(page.locator("#jobs")).to_have_text("No job matches.")


def test_an_array_is_one_row_and_dependencies_are_links(cluster, visit):
    array = cluster.submit("true", array="0-499", hold=True, name="chain-sweep")
    last = cluster.submit("true", after=[array], name=f"chain{MARKUP}")
    page = visit("/jobs?q=chain")
    assert ids(page, "jobs") == [array, last]
    expect(page.locator(f"#job-{array}")).to_contain_text("500 elements: 500 queued")
    expect(page.locator(f"#job-{array} .badge")).to_have_text(["queued", "held"])
    expect(page.locator(f"#job-{last}")).to_contain_text(MARKUP)
    follow(page, f"job {array} to succeed")
    expect(page.get_by_role("heading", level=1)).to_contain_text("chain-sweep")
    page.goto(f"/jobs?q={array}_499")
    assert ids(page, "jobs") == [f"{array}_499"]


def test_a_node_is_drained_shows_its_jobs_until_it_is_empty_and_is_resumed(cluster, visit):
    job = cluster.submit("until [ -e go ]; do sleep 0.05; done", node_label="a")
    cluster.await_running(job)
    page = visit("/nodes")
    row = page.locator("#node-a")
    row.get_by_role("button", name="Drain").click()
    expect(row.locator(".badge")).to_have_text(["up", "draining"])
    assert "up,draining" in cluster.ok("nodes")
    follow(page, "1")
    assert ids(page, "jobs") == [job]

    (cluster.directory / "go").touch()
    assert cluster.wait(job).state == "succeeded"
    refresh(page)
    expect(page.locator("h1 .badge")).to_have_text(["drained"])
    assert ids(page, "jobs") == []
    node = cluster.json("nodes")[0]
    assert (node["state"], node["draining"], node["drained"]) == ("up", True, True)

    page.get_by_role("button", name="Resume").click()
    expect(page.locator("h1 .badge")).to_have_text(["up"])
    assert not cluster.client.nodes()[0].draining


def test_all_jobs_are_evicted_from_a_draining_node_only_on_a_second_click(cluster, visit):
    job = cluster.submit("sleep 600", node_label="a")
    cluster.await_running(job)
    cluster.client.drain("a", reason="<b>a fan</b>")
    page = visit("/nodes/a")
    expect(page.locator("#facts")).to_contain_text("<b>a fan</b>")
    page.get_by_text("Evict all jobs").click()
    assert cluster.running(job)
    page.get_by_role("button", name="Yes, evict them").click()
    wait_until(lambda: cluster.client.status(job).state == "queued")
    cluster.client.cancel(job)
    cluster.client.resume("a")


def test_only_an_admin_drains_or_resumes_and_only_from_our_own_form(cluster, visit):
    eve, admin = visit("/nodes", user="eve"), visit("/nodes")
    expect(eve.locator("main button")).to_have_count(0)
    proof = {"proof": eve.locator("[name=proof]").input_value()}
    for action in "drain", "resume":
        for page in eve, admin:
            assert page.request.post(f"/nodes/a/{action}", form=proof).status == 403
    assert not cluster.client.nodes()[0].draining
    assert admin.request.get("/nodes/absent").status == 404


def test_long_names_can_be_read_whole_at_every_width(cluster, visit):
    flags = {"queue": f"{LONG}.{LONG}", "node_label": LONG, "name": LONG * 3}
    job = cluster.submit("sleep 600", client=cluster.client_of(LONG), **flags)
    cluster.await_running(job)
    page = visit("/notices", user=LONG)
    for path in "/", "/jobs?state=running", "/nodes", f"/nodes/{LONG}", f"/jobs/{job}", "/usage":
        page.goto(path)
        assert LONG in page.locator("main").inner_text(), path
        for width in 320, PHONE["width"], 768, 1280:
            page.set_viewport_size({"width": width, "height": 700})
            assert overflow(page) <= 0, (path, width)
            if path != "/usage" and job not in path:
                assert page.evaluate(OUT_OF_SIGHT) == [], (path, width)
    cluster.client.cancel(job)
