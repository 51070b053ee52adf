"""Tests of a job's page in a real browser: its times, failures, logs, tables and actions."""

import os
import re
import signal

import pytest
from controller.web.test_pages import browsing, csrf_field
from playwright.sync_api import expect
from support.browser import browser_page
from support.cli import wait_until
from support.cluster import cluster_up
from support.steps import Reader, asked, launch

from shoal.display.descriptions import clock
from shoal.records.jobs import JobSpec

NODE = "node-" + "with-a-long-name-" * 3 + "0"
CONFIG = f"[queues.default]\nmax_priority = 10\n[nodes.{NODE}]\ncpus = 4"
HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with cluster_up(tmp_path_factory.mktemp("cluster"), CONFIG) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def signed_in(cluster):
    with browser_page() as page:
        page.goto(cluster.address)
        page.get_by_label("Token").fill(cluster.client.add_token("ana"))
        page.keyboard.press("Enter")
        expect(page.get_by_role("button", name="Sign out")).to_be_visible()
        surprises = []
        page.on("dialog", lambda dialog: (surprises.append(dialog.message), dialog.dismiss()))
        page.on("pageerror", lambda error: surprises.append(error))
        page.on("console", lambda line: "Policy" in line.text and surprises.append(line.text))
        yield page, surprises


@pytest.fixture
def page(signed_in):
    page, surprises = signed_in
    page.set_viewport_size({"width": 1280, "height": 800})
    yield page
    assert not surprises


@pytest.fixture
def submit(cluster):
    """Submit jobs as ana, and cancel them after the test."""
    ana, jobs = cluster.client_of("ana"), []

    def submit(command, **flags):
        jobs.append(cluster.submit(command, client=ana, **flags))
        return jobs[-1]

    yield submit
    for job in reversed(jobs):
        ana.cancel(job)


def visit(page, cluster, job, rest=""):
    page.goto(f"{cluster.address}/jobs/{job}{rest}")


def refresh(page):
    """Have the page refresh itself now, as it does when its tab comes to the front."""
    page.evaluate("""() => new Promise((done) => {
        document.addEventListener("shoal:refreshed", () => done(), { once: true });
        document.dispatchEvent(new Event("visibilitychange"));
    })""")


def press(page, *buttons):
    for name in buttons[:-1]:
        page.get_by_role("button", name=name).click()
    with page.expect_navigation():
        page.get_by_role("button", name=buttons[-1]).click()


def fact(page, name):
    return page.locator(f"#facts dt:text-is('{name}') + dd")


def fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 700})
    return page.evaluate("document.documentElement.scrollWidth") <= 360


def test_hold_requeue_priority_release_and_cancel_keep_the_first_start(cluster, page, submit):
    job = submit("sleep 600", name="<script>alert(2)</script>")
    wait_until(lambda: cluster.running(job) and cluster.client.status(job).running_seconds > 1)
    first = cluster.client.status(job).started_at
    visit(page, cluster, job)
    press(page, "Hold")
    press(page, "Requeue…", "Yes, requeue it")
    wait_until(lambda: cluster.client.status(job).state == "queued")
    waiting = cluster.client.status(job)
    assert (waiting.started_at, waiting.held) == (None, True)
    assert waiting.first_started_at == pytest.approx(first, abs=0.1)
    refresh(page)
    expect(fact(page, "Started")).to_have_text(clock(waiting.first_started_at))
    expect(fact(page, "Time")).to_have_text(f"{round(waiting.running_seconds)}s in all, over 1 run")

    for priority in "11", "7":
        visit(page, cluster, job)
        page.get_by_role("button", name="Priority…").click()
        page.get_by_label("New priority").fill(priority)
        refresh(page)
        press(page, "Set priority")
        if priority == "11":
            expect(page.get_by_role("alert")).to_contain_text("10")
            expect(page.get_by_role("link", name=f"Back to job {job}")).to_be_visible()
    expect(fact(page, "Priority")).to_have_text("7")

    assert cluster.client.status(job).running_seconds == waiting.running_seconds
    press(page, "Release")
    expect(fact(page, "Time")).to_contain_text("over 2 runs")
    expect(fact(page, "Started")).to_have_text(clock(waiting.first_started_at))
    press(page, "Cancel job…", "Yes, cancel it")
    ended = cluster.wait(job)
    assert ended.reason == "cancelled by ana"
    last_run = ended.finished_at - ended.started_at
    assert ended.running_seconds == pytest.approx(waiting.running_seconds + last_run, abs=0.01)


def test_a_failed_worker_is_at_the_top_and_in_lists_while_the_job_runs(cluster, page, submit):
    script = f"[ $SHOAL_WORKER = 0 ] && exec sleep 600; printf '\\033[31m%s\\n' '{HOSTILE}'; exit 3"
    job = submit(script, workers=2, mode="independent", name="x" * 200)
    wait_until(lambda: cluster.client.status(job).failure)
    note = "orker 1 failed: it exited with code 3"
    visit(page, cluster, job)
    expect(page.locator("#failure")).to_be_in_viewport()
    expect(page.locator("#failure")).to_contain_text(note)
    expect(page.locator("#failure pre")).to_have_text(HOSTILE)
    assert fits_a_phone(page)
    for path in "/", "/jobs":
        page.goto(cluster.address + path)
        expect(page.locator("tr", has_text=note)).to_contain_text(HOSTILE)
    assert note in cluster.ok("jobs")
    assert f"failed:\n  {HOSTILE}\n" in cluster.ok("status", job)
    with browsing(cluster, "eve") as eve:
        for path in f"/jobs/{job}", "/jobs":
            assert note in (text := eve.get(path).text)
            assert "onerror" not in text


def test_output_is_followed_and_can_be_read_back_and_downloaded(cluster, page, submit):
    job = submit(f"""
        await() {{ until [ -e $1 ]; do sleep 0.05; done; }}
        seq 20000; printf '10%%'; await a; printf '\\rdone\\n%s\\n' '{HOSTILE}'
        await b; echo more; await c; seq 200000; sleep 600
    """)

    def write(gate, text):
        (cluster.directory / gate).touch()
        wait_until(lambda: text in cluster.client.logs(job))

    write("-", "10%")
    visit(page, cluster, job)
    log = page.locator("#logs pre")
    is_at_end = "box => box.scrollTop + box.clientHeight >= box.scrollHeight - 4"
    expect(log).to_contain_text("20000 10%")
    write("a", HOSTILE)
    expect(log).to_contain_text(f"20000 done {HOSTILE}")
    assert log.evaluate(is_at_end)

    for parts in 3, 4:
        page.get_by_role("link", name="Earlier lines").click()
        expect(log.locator("[data-start]")).to_have_count(parts)
    expect(page.get_by_role("link", name="Earlier lines")).to_be_hidden()
    position = log.evaluate("box => box.scrollTop")
    write("b", "more")
    refresh(page)
    expect(log.locator("[data-start]")).to_have_count(5)
    assert log.text_content().split("\n") == [
        *map(str, range(1, 20001)),
        "done",
        HOSTILE,
        "more",
        "",
    ]
    assert log.evaluate("box => box.scrollTop") == position

    write("c", "200000")
    refresh(page)
    expect(page.get_by_role("link", name="Later lines")).to_be_visible()
    page.get_by_role("link", name="To the end").click()
    expect(log).to_contain_text("199999 200000")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.suggested_filename == f"job-{job}-worker-0.log"
    assert download.value.path().read_bytes().decode() == cluster.client.logs(job)

    page.get_by_role("link", name="Enlarge").click()
    page.get_by_role("link", name="From the start").click()
    page.get_by_role("link", name="Later lines").click()
    expect(log).to_contain_text(re.compile(r"^1\n2\n.*\ndone\n", re.DOTALL))


def test_what_is_left_out_is_counted_and_can_be_reached(cluster, page, submit):
    job = submit("echo from $SHOAL_WORKER; sleep 600", workers=10, cpus=0.1, mode="independent")
    cluster.await_running(job, 10)
    for _ in range(50):
        cluster.client.hold(job)
        cluster.client.release(job)
    visit(page, cluster, job)
    expect(page.locator("#events")).to_contain_text("11 more events left out")
    page.get_by_role("link", name="All 111 events").click()
    page.get_by_role("link", name="Next").first.click()
    expect(page.locator("#events")).to_contain_text("111 of 111")
    expect(page.locator("#events tr").last).to_contain_text("job submitted")

    visit(page, cluster, job)
    expect(page.locator("#logs")).to_contain_text("2 more logs left out")
    page.get_by_role("link", name="All 10 logs").click()
    assert fits_a_phone(page)
    page.get_by_role("link", name="Worker 9").click()
    expect(page.locator("#logs pre")).to_have_text("from 9")

    array = submit("true", array="1-250", hold=True)
    visit(page, cluster, array)
    expect(page.locator("#elements")).to_contain_text("150 more elements left out")
    page.get_by_role("link", name="All 250 elements").click()
    page.get_by_role("link", name="Last").first.click()
    expect(page.get_by_role("link", name=f"{array}_250")).to_be_visible()


def test_an_arrays_failed_elements_are_found_and_rerun(cluster, page, submit):
    gate = submit("true", hold=True)
    script = (
        'echo "in $SHOAL_ARRAY_INDEX"; [ $((SHOAL_ARRAY_INDEX % 2)) = 0 ] || [ "$A$B" = "x y" ]'
    )
    array = submit(script, array="0-3", after=[gate])
    visit(page, cluster, f"{array}_1")
    fact(page, "Element").get_by_role("link", name=array).click()
    expect(fact(page, "Waits for")).to_have_text(f"job {gate} to succeed waiting")
    fact(page, "Waits for").get_by_role("link").click()
    expect(fact(page, "Awaited by")).to_have_text(f"job {array}")
    press(page, "Release")
    cluster.wait(array)

    visit(page, cluster, array)
    expect(fact(page, "Depends on").get_by_role("link")).to_have_text(f"job {gate} to succeed")
    expect(page.locator("#failure pre")).to_have_text(re.compile("in [13]"))
    page.get_by_role("link", name="2 failed").click()
    expect(page.locator("#elements td:first-child")).to_have_text([f"{array}_1", f"{array}_3"])
    page.get_by_role("button", name="Rerun…").click()
    page.get_by_label("Environment").fill('\n export A="x " \nB=y\n')
    press(page, "Rerun 2 failed elements")
    again = cluster.wait(page.url.rpartition("/")[2])
    assert (again.state, [each.index for each in again.elements]) == ("succeeded", [1, 3])


def test_a_rerun_finds_python_and_is_submitted_once_by_a_double_click(cluster, page):
    job = cluster.client_of("ana").submit(["python", "-c", "import msgspec"])
    cluster.wait(job)
    visit(page, cluster, job)
    page.get_by_role("button", name="Rerun…").click()
    with page.expect_navigation():
        page.get_by_role("button", name="Yes, rerun it").dblclick()
    assert cluster.wait(page.url.rpartition("/")[2]).state == "succeeded"
    assert cluster.client.jobs()[-1].id == str(int(job) + 1)


def test_a_batch_jobs_steps_are_listed(cluster, page):
    ana = cluster.client_of("ana")
    job = ana._jobs.submit(JobSpec(command=("sleep", "600"), is_batch=True))
    cluster.await_running(job)
    for name, script in (HOSTILE, "exit 4"), ("second", "true"):
        with asked(ana, job, name=name) as step:
            launch(step, script)
            Reader(step).finish()
    visit(page, cluster, job)
    rows = page.locator("#steps tr:has(td)")
    expect(rows).to_contain_text(["succeeded", "exit code 4"])
    expect(rows.last).to_contain_text(HOSTILE)
    assert fits_a_phone(page)
    with browsing(cluster, "eve") as eve:
        assert "exit code 4" in (text := eve.get(f"/jobs/{job}/steps").text)
        assert "onerror" not in text
    ana.cancel(job)


@pytest.mark.long
def test_a_node_that_does_not_answer_holds_up_neither_the_page_nor_its_log(cluster, page, submit):
    job = submit("echo hello; sleep 600")
    wait_until(lambda: "hello" in cluster.client.logs(job))
    frozen = cluster.client.nodes()[0].pid
    os.kill(frozen, signal.SIGSTOP)
    try:
        visit(page, cluster, job)
        expect(page.locator("#logs")).to_contain_text("cannot be read for now")
    finally:
        os.kill(frozen, signal.SIGCONT)
    expect(page.locator("#logs pre")).to_have_text("hello")
    assert cluster.client.status(job).requeues == 0


@pytest.mark.parametrize("action", ["hold", "release", "requeue", "priority", "rerun", "cancel"])
def test_an_action_needs_the_right_to_it_and_our_own_form(cluster, submit, action):
    job = submit("true", hold=True)
    url = f"/jobs/{job}/{action}"
    with browsing(cluster, "ana") as ana, browsing(cluster, "eve") as eve:
        assert url not in eve.get(f"/jobs/{job}").text
        for who, form in (eve, csrf_field(eve)), (ana, {}), (ana, csrf_field(eve)):
            assert who.post(url, data=form | {"priority": "1"}).status_code == 403
        assert ana.get(url).status_code == 405
    assert [event.type for event in cluster.client.events(job)] == ["job_submitted"]


def test_wrong_requests_get_a_page_that_says_why(cluster, submit):
    job = submit("echo secret")
    cluster.wait(job)
    here = f"/jobs/{job}"
    with browsing(cluster, "ana") as ana, browsing(cluster, "eve") as eve:
        for path in "logs", "logs/0/0", "logs/0/0?after=0", "logs/0/0/download":
            assert eve.get(f"{here}/{path}").status_code == 403
        for path, status in [
            ("logs/0/1", 404),
            ("logs/-1/0/download", 404),
            ("logs/0/0?before=-1", 400),
            ("logs/0/0?before=0", 200),
            (f"logs/0/0?before={2**62}", 200),
            (f"logs/0/0?after={2**62}", 200),
            *((f"{table}?skip=9999", 200) for table in ("events", "logs", "steps", "workers")),
        ]:
            assert ana.get(f"{here}/{path}").status_code == status, path
        for action, form, message in [
            ("priority", {"priority": "high"}, "whole number"),
            ("hold", {}, "has ended as succeeded"),
            ("rerun", {"environment": "A=1\nhunter2"}, "Line 2 of the environment"),
        ]:
            answer = ana.post(f"{here}/{action}", data=csrf_field(ana) | form)
            assert (answer.status_code, message in answer.text) == (400, True)
            assert "hunter2" not in answer.text
