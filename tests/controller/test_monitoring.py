"""Tests of the Prometheus metrics, the health check and the OpenAPI document."""

import os
import signal
import time

import httpx
import jsonschema
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import training
from support.cli import wait_until
from support.cluster import cluster_up

CONFIG = """
    [queues.owner]
    capacity = 100
    [queues.borrower]
    capacity = 0
    [preemption]
    interval = "0.1s"
    [nodes.n]
    cpus = 2
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with cluster_up(tmp_path_factory.mktemp("cluster"), CONFIG) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def http(cluster):
    headers = {"Authorization": f"Bearer {cluster.token}"}
    with httpx.Client(base_url=cluster.address, headers=headers, trust_env=False) as http:
        yield http


def metric(http, name, **labels):
    families = text_string_to_metric_families(http.get("/metrics").text)
    (value,) = (
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == f"shoal_{name}" and labels.items() <= sample.labels.items()
    )
    return value


def test_metrics_follow_a_wait_a_preemption_and_a_recovery(cluster, http):
    assert metric(http, "preemptions_total", queue="borrower") == 0
    settings = {"faults": [{"at": "map", "iteration": 3, "worker": 1}]}
    trained = cluster.wait(cluster.submit(training.command(settings), queue="owner", workers="2:2"))
    assert metric(http, "rounds_repeated_total", queue="owner") == trained.rounds_repeated == 1
    assert metric(http, "jobs_finished_total", queue="owner", state="succeeded") == 1

    borrower = cluster.submit(
        "sleep 600", queue="borrower", workers=2, mode="independent", max_restarts=1
    )
    os.kill(cluster.await_running(borrower, 2)[0].pid, signal.SIGKILL)
    wait_until(lambda: metric(http, "recoveries_total", queue="borrower") == 1)
    assert metric(http, "queue_used_ratio", queue="borrower") == 1
    owner = cluster.submit("sleep 600", queue="owner", cpus=2)
    cluster.await_running(owner)
    assert metric(http, "preemptions_total", queue="borrower") == 2
    assert metric(http, "queue_held_cpus", queue="owner") == 2
    assert metric(http, "queue_wanted_cpus", queue="borrower") == 2
    assert metric(http, "queue_waiting_jobs", queue="borrower") == 1
    assert metric(http, "queue_longest_wait_seconds", queue="borrower") > 0
    assert metric(http, "job_wait_seconds_count", queue="owner") == 2
    assert metric(http, "node_up", node="n") == 1
    cluster.restart()
    assert metric(http, "jobs_finished_total", queue="owner", state="failed") == 0
    waited = metric(http, "queue_longest_wait_seconds", queue="borrower")
    assert 0 < waited <= time.time() - cluster.client.events(borrower)[-1].time
    for job in borrower, owner:
        cluster.client.cancel(job)
        cluster.wait(job)


def test_health_needs_no_token_and_metrics_do(cluster):
    with httpx.Client(base_url=cluster.address, trust_env=False) as stranger:
        assert stranger.get("/health").json() == {"status": "ok"}
        assert stranger.head("/health").status_code == 200
        assert stranger.get("/metrics").status_code == 401


def test_every_answer_is_as_the_openapi_document_says(cluster, http, tmp_path):
    document = http.get("/openapi.json").json()
    job = cluster.wait(cluster.submit("exit 1", queue="owner")).id
    bodies = {"submit": {"command": ["true"], "queue": "owner"}, "watch": {}, "rerun": {}}
    held = cluster.submit("true", queue="owner", hold=True)
    waiting = {"jobs": [cluster.submit("true", queue="owner", after=held)]}
    bodies |= dict.fromkeys(["hold", "release", "requeue"], waiting)
    bodies["update"] = {"job": held, "changes": {"name": "renamed"}}
    bodies["cancel_many"] = {"jobs": [held]}
    bodies["admission"] = bodies["submit"]
    bodies |= {name: {"jobs": [job]} for name in ("search", "search_steps")}
    # These need an archive, a running step, the Unix socket or Ray, so their refusals are checked.
    refused = {"upload", "signal_step", "add_sign_in_code"}
    operations = [
        (method, path, operation)
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    ]
    assert len(operations) > 15

    def check(value, content):
        schema = content["application/json"]["schema"]
        jsonschema.validate(value, schema | {"components": document["components"]})

    for method, path, operation in operations:
        if (body := bodies.get(operation["operationId"])) is not None:
            check(body, operation["requestBody"]["content"])
        query = {"user": "ana"} if path.endswith("tokens") else {}
        target = job
        if path.endswith("elements"):
            target = cluster.wait(cluster.submit("true", queue="owner", array="0-1")).id
        elif path.endswith("fetch"):
            target = cluster.wait(cluster.submit("true", queue="owner", ship=tmp_path)).id
        elif path.endswith("signal"):
            target, query = cluster.submit("sleep 600", queue="owner"), {"number": 15}
            cluster.await_running(target)
        url = path.format(job=target, node="n", step=0, invitation="none")
        answer = http.request(method, url, json=body, params=query)
        may_refuse = operation["operationId"] in refused or "joining" in operation.get("tags", ())
        assert answer.is_success or (may_refuse and answer.is_client_error), (path, answer.text)
        content = operation["responses"].get(
            str(answer.status_code), operation["responses"]["default"]
        )["content"]
        assert answer.headers["Content-Type"].partition(";")[0] in content, path
        if "application/json" in content:
            check(answer.json(), content)
        assert path in http.get("/docs").text
