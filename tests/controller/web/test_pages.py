"""Tests of the dashboard's pages over HTTP: sign-in, permissions, filters, logs and errors."""

import re
from contextlib import contextmanager

import httpx
import pytest
from support.cluster import cluster_up

PAGES = ["/", "/jobs", "/jobs/1", "/nodes", "/nodes/n", "/usage", "/notices"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    config = "[queues.default]\n[queues.other]\n[nodes.n]\ncpus = 4"
    with cluster_up(tmp_path_factory.mktemp("cluster"), config) as cluster:
        cluster.wait(cluster.submit("true"))
        yield cluster


@contextmanager
def browsing(cluster, user=None):
    with httpx.Client(base_url=cluster.address, trust_env=False) as http:
        if user is not None:
            signed_in = http.post("/sign-in", data={"token": cluster.client.add_token(user)})
            assert "httponly" in signed_in.headers["Set-Cookie"].lower()
        yield http


def csrf_field(http):
    """Return the form field with the CSRF token of the signed-in user."""
    return {"proof": re.search(r'name="proof" value="(\w+)"', http.get("/").text)[1]}


def listed(http, **filters):
    """Return the ids of the jobs that the jobs page lists under these filters."""
    return list(dict.fromkeys(re.findall(r'"/jobs/(\d+)"', http.get("/jobs", params=filters).text)))


@pytest.mark.parametrize("path", PAGES)
def test_a_page_is_only_for_those_whose_token_is_valid(cluster, path):
    with browsing(cluster) as stranger, browsing(cluster, "leaver") as http:
        assert stranger.get(path).headers["Location"].startswith("/sign-in")
        assert (
            "default-src 'none'"
            in http.get(path).raise_for_status().headers["Content-Security-Policy"]
        )
        cluster.client.revoke_tokens("leaver")
        assert http.get(path).headers["Location"].startswith("/sign-in")


def test_a_cookie_cannot_be_made_up_and_opens_no_route_of_the_api(cluster):
    with browsing(cluster, "ana") as http:
        assert http.get("/api/v1/jobs").status_code == 401
        ((name, ticket),) = http.cookies.items()
        for forged in ticket.replace(".", ".9", 1), "a.b.c", "":
            http.cookies = {name: forged}
            assert http.get("/").status_code == 303
        assert http.post("/sign-in", data={"token": "wrong"}).status_code == 401


@pytest.mark.parametrize("target", ["/jobs", "//jobs", "/\\jobs", "jobs"])
def test_signing_in_leads_to_a_page_of_this_site(cluster, target):
    with browsing(cluster) as http:
        answer = http.post("/sign-in", data={"token": f" {cluster.token}\n", "next": target})
        assert answer.headers["Location"] == "/jobs"


def test_held_and_dependent_jobs_and_arrays_have_pages_with_all_their_events(tmp_path):
    with cluster_up(tmp_path) as cluster, browsing(cluster, "eve") as eve:
        held = cluster.submit("echo secret", hold=True)
        array = cluster.submit("echo secret", array="0-1", after=[held])

        def page(job):
            text = eve.get(f"/jobs/{job}").raise_for_status().text
            assert "secret" not in text
            return text

        assert "until it is released" in page(held)
        for job in array, f"{array}_1":
            assert f"job {held} to succeed" in re.sub("<.*?>", "", page(job))
        cluster.client.release(held)
        cluster.wait(array)
        assert "job released" in page(held)
        assert "job dependencies met" in page(array)
        assert "job succeeded" in page(f"{array}_1")


def test_only_the_owner_reads_a_job_and_cancels_it_from_our_own_form(cluster):
    job = cluster.submit("echo sec''ret; sleep 600", client=cluster.client_of("ana"))
    next(iter(cluster.client.stream_logs(job, follow=True)))
    page = f"/jobs/{job}"
    with browsing(cluster, "ana") as ana, browsing(cluster, "eve") as eve:
        assert not re.search("secret|sleep 600|/cancel", eve.get(page).text)
        assert len(re.findall("secret|sleep 600|/cancel", ana.get(page).text)) == 3
        for who, form in [(eve, csrf_field(eve)), (ana, {}), (ana, csrf_field(eve))]:
            assert who.post(f"{page}/cancel", data=form).status_code == 403
        assert cluster.client.status(job).state == "running"
        ana.post(f"{page}/cancel", data=csrf_field(ana))
    assert cluster.wait(job).reason == "cancelled by ana"


def test_jobs_are_filtered_and_come_in_pages(cluster):
    cy = cluster.client_of("cy")
    blocker = cluster.submit("sleep 600", client=cy, cpus=4)
    waiting = [cluster.submit("true", client=cy, cpus=4, queue="other") for _ in range(103)]
    for job in waiting[1:]:
        cy.cancel(job)
    with browsing(cluster, "cy") as http:
        assert listed(http, user="cy", state="running") == [blocker]
        assert listed(http, queue="other", state="queued") == waiting[:1]
        assert listed(http, user="nobody") == []
        assert listed(http, queue="other", state="cancelled") == waiting[:2:-1]
        assert f"before={waiting[3]}" in http.get("/jobs?queue=other").text
        assert listed(http, queue="other", before=waiting[3]) == waiting[2:0:-1]
        assert listed(http, queue="other", state="cancelled", q="SH") == waiting[:2:-1]
        assert f"before={waiting[3]}" in http.get("/jobs?queue=other&q=sh").text
        assert listed(http, queue="other", q="sh", before=waiting[3]) == waiting[2:0:-1]
    for job in waiting[0], blocker:
        cy.cancel(job)


def test_a_search_finds_only_the_names_that_its_user_is_shown(cluster):
    ana = cluster.client_of("ana")
    jobs = [ana.submit(["./hidden-program", "argument", "\udcff"], hold=True) for _ in range(2)]
    ana.cancel(jobs[1])
    with browsing(cluster, "ana") as owner, browsing(cluster, "eve") as eve:
        assert listed(owner, q="hidden") == jobs
        assert listed(owner, q="argument") == []
        assert listed(eve, q="hidden") == []
        assert listed(eve, q=jobs[1]) == jobs[1:]
    ana.cancel(jobs[0])


def test_a_log_is_shown_as_a_terminal_would_leave_it_and_only_its_end(cluster):
    junk = r"printf '\033]%.0s' $(seq 20000); printf '\033[%05000dm\n' 1"
    job = cluster.submit(rf"seq 100000; {junk}; printf '10%%\r\033[32mdone\033[0m \377\r\n'")
    cluster.wait(job)
    with browsing(cluster) as http:
        page = http.get(f"/jobs/{job}", headers={"Authorization": f"Bearer {cluster.token}"}).text
    assert "\n100000\n\ndone \ufffd" in page
    assert "\n99000\n" not in page


@pytest.mark.parametrize(
    ("path", "status"),
    [("/jobs/999", 404), ("/jobs/<b>", 404), ("/nowhere", 404), ("/jobs?state=<b>", 400)],
)
def test_a_wrong_address_gets_a_page_that_says_so(cluster, path, status):
    with browsing(cluster, "ana") as http:
        answer = http.get(path)
    assert answer.status_code == status
    assert "Back to the overview" in answer.text
    assert "<b>" not in answer.text
