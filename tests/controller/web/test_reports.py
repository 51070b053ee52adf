"""Tests of the reports of usage and queues, and of the API's page, as a user meets them."""

import csv
import json
import shutil
import sqlite3
import subprocess
from contextlib import closing
from datetime import datetime

import httpx
import jsonschema
import pytest
from playwright.sync_api import expect
from support.browser import PHONE, overflow
from support.cli import TIMEOUT
from support.cluster import cluster_up

CONFIG = """
    [nodes.plain]
    cpus = 2
    memory = "4GiB"
    gpus = 1
    [nodes.fast]
    cpus = 1
    label = "a100"
"""
FORMULA, MARKUP, LONG = '=1+1;@x,"y"', "<img src=x onerror=alert(1)>", "é" * 120
# The hour, user, queue, CPU hours and GPU hours. The week of 4 March lacks the first and the last.
HISTORY = [
    ("2024-03-03 23:00", "ana", "a", 100, 100),
    ("2024-03-04 00:00", "ana", "a", 1, 2),
    ("2024-03-07 12:00", "ana", "b", 2, 0),
    ("2024-03-10 23:00", "bo", "a", 4, 1),
    ("2024-03-11 00:00", "bo", "b", 100, 100),
    ("2023-01-01 12:00", FORMULA, MARKUP, 2, 0),
    ("2023-01-01 12:00", LONG, "-" + LONG, 1, 0),
]
WEEK = ["--since", "2024-03-04", "--until", "2024-03-11"]


def unix(text):
    return datetime.fromisoformat(f"{text}Z").timestamp()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with cluster_up(tmp_path_factory.mktemp("cluster"), CONFIG, env={"TZ": "UTC"}) as cluster:
        rows = [(unix(at) // 3600, *who, c * 3600, g * 3600) for at, *who, c, g in HISTORY]
        with closing(sqlite3.connect(cluster.home / "shoal.db")) as database, database:
            database.executemany("INSERT INTO usage VALUES (?, ?, ?, ?, ?)", rows)
        yield cluster


@pytest.fixture(scope="module")
def http(cluster):
    headers = {"Authorization": f"Bearer {cluster.token}"}
    with httpx.Client(
        base_url=cluster.address, headers=headers, timeout=TIMEOUT, trust_env=False
    ) as client:
        yield client


def cells(page, card):
    rows = page.locator(f"{card} tr:has(td)").all_inner_texts()
    return [[cell.strip() for cell in row.split("\t") if cell.strip()] for row in rows]


def download(page, card):
    with page.expect_download() as started:
        page.locator(card).get_by_role("link", name="CSV").click()
    return started.value.suggested_filename, started.value.path().read_text("utf-8")


def test_queues_have_a_part_for_each_label(cluster, visit):
    jobs = [cluster.submit("sleep 600", node_label="a100") for _ in range(2)]
    cluster.await_running(jobs[0])
    plain, labelled = cluster.ok("queues").split("\nOn the nodes labelled a100:\n")
    assert plain.split()[-3:] == ["0%", "0", "0"]
    assert labelled.split()[-3:] == ["100%", "1", "1"]
    assert cluster.ok("queues", "--label", "a100") == labelled
    assert cluster.ok("queues", "--label", "") == plain
    (queue,) = cluster.json("queues")
    counts = [(q["label"], q["running_jobs"], q["waiting_jobs"]) for q in queue["labelled"]]
    assert (queue["running_jobs"], counts) == (0, [("a100", 1, 1)])
    assert "labelled a100" in cluster.ok("queues", "--config", cluster.config_file)
    page = visit("/")
    expect(page.locator("tr:has-text('labelled a100') + tr")).to_contain_text("1 CPU for 1 job")
    expect(page.locator("#shares h3").last).to_have_text("default on the nodes labelled a100")
    for job in jobs:
        cluster.client.cancel(job)


def test_a_queue_counts_the_jobs_that_do_not_ask_for_resources_yet(cluster, visit):
    first = cluster.submit("sleep 600", node_label="a100")
    cluster.await_running(first)
    later = [{}, {"hold": True}, {"after": [first]}, {"array": "1-1000%2"}]
    jobs = [cluster.submit("sleep 600", node_label="a100", **options) for options in later]
    (queue,) = cluster.client.queues("a100")
    assert (queue.waiting_jobs, queue.ineligible_jobs, queue.wanted.cpus) == (1003, 1000, 3)
    assert cluster.ok("queues", "--label", "a100").split()[-2:] == ["1", "1003"]
    assert cluster.client.queues()[0].waiting_jobs == 0
    row = visit("/").locator("tr:has-text('labelled a100') + tr")
    expect(row).to_contain_text("3 CPUs for 3 jobs and 1000 jobs not yet eligible")
    for job in [*jobs, first]:
        cluster.client.cancel(job)
        cluster.wait(job)
    assert cluster.client.queues("a100")[0].waiting_jobs == 0


def test_a_week_has_its_totals_by_user_and_queue(visit):
    page = visit("/usage", user="ana")
    page.get_by_label("From").fill("2024-03-04")
    page.get_by_label("To", exact=True).fill("2024-03-10")
    with page.expect_navigation():
        page.get_by_role("button", name="Show").click()
    assert cells(page, "#by-user") == [["ana", "3", "2"], ["bo", "4", "1"], ["Total", "7", "3"]]
    assert cells(page, "#by-queue") == [["a", "5", "3"], ["b", "2", "0"], ["Total", "7", "3"]]
    assert len(cells(page, "#by-user-queue")) == 4
    page.get_by_role("link", name="Later").click()
    expect(page.get_by_label("To", exact=True)).to_have_value("2024-03-17")
    expect(page.locator("#by-user tbody tr")).to_have_text(["bo 100.0 100.0"], use_inner_text=True)


def test_the_page_the_command_and_the_api_give_the_same_csv(cluster, http, visit):
    page = visit("/usage?from=2024-03-04&to=2024-03-10")
    name, text = download(page, "#by-queue")
    assert name == "usage-by-queue-2024-03-04-to-2024-03-10.csv"
    assert text == 'queue,cpu_hours,gpu_hours\n"a",5.0,3.0\n"b",2.0,0.0\n'
    assert cluster.ok("usage", *WEEK, "--by", "queue", "--csv") == text
    query = {"since": unix("2024-03-04 00:00"), "until": unix("2024-03-11 00:00"), "by": "queue"}
    assert http.get("/api/v1/usage.csv", params=query).text == text
    totals = http.get("/api/v1/usage", params=query).json()
    assert totals[0] == {"user": "", "queue": "a", "cpu_hours": 5, "gpu_hours": 3}
    table = cluster.ok("usage", *WEEK, "--by", "user").splitlines()
    assert [" ".join(line.split()) for line in table[1:]] == ["ana 3 2", "bo 4 1", "(total) 7 3"]


def test_names_stay_text_and_fit_a_phone(visit):
    page = visit("/usage?from=2023-01-01&to=2023-01-01", viewport=PHONE)
    assert cells(page, "#by-user-queue")[0] == [FORMULA, MARKUP, "2", "0"]
    assert overflow(page) <= 0
    rows = list(csv.reader(download(page, "#by-user-queue")[1].splitlines()))
    assert [row[:2] for row in rows[1:]] == [[f"'{FORMULA}", MARKUP], [LONG, f"'-{LONG}"]]


def test_the_download_needs_a_sign_in_and_real_dates(cluster, http):
    stranger = httpx.get(f"{cluster.address}/usage.csv", trust_env=False, timeout=TIMEOUT)
    assert stranger.headers["Location"].startswith("/sign-in")
    refused = http.get("/usage.csv?from=monday")
    assert (refused.status_code, "is not a date" in refused.text) == (400, True)


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_example_on_the_api_page_runs_as_pasted(cluster, visit):
    page = visit("/docs", viewport=PHONE)
    assert overflow(page) <= 0
    env = {"PATH": cluster.env["PATH"], "SHOAL_TOKEN": cluster.token}
    line = page.inner_text("#example")
    done = subprocess.run(line, shell=True, env=env, capture_output=True, timeout=TIMEOUT)
    job = cluster.wait(json.loads(done.stdout))
    assert (job.state, job.per_worker.cpus, job.per_worker.memory) == ("succeeded", 0.5, 256 << 20)
    assert f"hello from {job.id}" in cluster.client.logs(job.id)


def test_the_api_page_says_what_is_required_and_the_defaults(cluster, http, visit):
    page = visit("/docs")
    spec = {name: rest for name, *rest in cells(page, "#JobSpec")}
    assert [name for name, (_, need, _) in spec.items() if need == "required"] == ["command"]

    def defaults(rows):
        stated = {name: need.removeprefix("default ") for name, _, need, _ in rows}
        return {name: json.loads(text) for name, text in stated.items() if text != "required"}

    resources = defaults(cells(page, "#NamedResources"))
    assert resources == {"cpus": 1, "memory": 0, "gpus": 0}
    spelt_out = defaults(cells(page, "#JobSpec"))
    assert spelt_out["resources"] == resources
    jobs = [
        http.post("/api/v1/jobs", json=body | {"command": ["true"]}).raise_for_status().json()
        for body in ({}, spelt_out)
    ]
    bare, full = map(cluster.wait, jobs)
    assert (full.state, full.per_worker, full.mode) == ("succeeded", bare.per_worker, bare.mode)


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ([1500, 1024, 1], {"cpus": 1.5, "memory": 1024, "gpus": 1}),
        ({"cpus": 1.5, "memory": 1024, "gpus": 1}, {"cpus": 1.5, "memory": 1024, "gpus": 1}),
        ({"memory": "1G"}, {"cpus": 1, "memory": 1 << 30, "gpus": 0}),
    ],
)
def test_resources_are_named_or_a_list(http, resources, expected):
    body = {"command": ["true"], "hold": True, "resources": resources}
    components = http.get("/openapi.json").json()["components"]
    jsonschema.validate(body, {"$ref": "#/components/schemas/JobSpec", "components": components})
    assert http.post("/api/v1/admission", json=body).is_success
    job = http.post("/api/v1/jobs", json=body).json()
    assert http.get(f"/api/v1/jobs/{job}").json()["per_worker"] == expected


@pytest.mark.parametrize(
    ("resources", "message"),
    [
        ('{"gpu": 1}', "unknown field `gpu`"),
        ('{"gpus": 0.5}', "Expected `int`"),
        ('{"memory": "4"}', "needs a unit"),
        ('{"cpus": 0}', "0.001 or more"),
        ('{"cpus": 1e999}', "must be a number"),
        ('{"memory": -1}', "cannot be negative"),
    ],
)
def test_bad_resources_are_refused(http, resources, message):
    answer = http.post("/api/v1/jobs", content=f'{{"command": ["true"], "resources": {resources}}}')
    assert (answer.status_code, message in answer.json()["error"]) == (400, True), answer.text
