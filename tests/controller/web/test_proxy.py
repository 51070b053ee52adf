"""Tests of the API and the dashboard behind a reverse proxy."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from support.cli import TIMEOUT, wait_until
from support.cluster import Cluster, cluster_up

import shoal

NODE = "[nodes.n]\ncpus = 2"


class Forward(BaseHTTPRequestHandler):
    """Passes what is under /shoal to the controller, unless the server has errors to give."""

    def do_GET(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self.path.startswith("/shoal"):
            self.send_error(404)
            return
        if proxy.errors and "wait=0" not in self.path:  # a wait's first request gets through
            self.send_error(proxy.errors.pop())
            return
        path = self.path.removeprefix("/shoal") if proxy.strips else self.path
        with httpx.Client(timeout=TIMEOUT, trust_env=False) as http:
            answer = http.request(
                self.command, proxy.target + path, headers=self.headers.items(), content=body
            )
        self.send_response_only(answer.status_code)
        for header in answer.headers.multi_items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(answer.content)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def proxy_for(cluster, *, strips=True):
    with ThreadingHTTPServer(("127.0.0.1", 0), Forward) as proxy:
        proxy.target, proxy.strips, proxy.errors = cluster.address, strips, []
        proxy.origin = f"http://127.0.0.1:{proxy.server_port}"
        threading.Thread(target=proxy.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with cluster_up(tmp_path_factory.mktemp("plain"), NODE) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def prefixed(tmp_path_factory):
    flags = ["--public-url", "https://lab.example/shoal/"]
    with cluster_up(tmp_path_factory.mktemp("prefixed"), NODE, flags) as cluster:
        yield cluster


def test_a_wait_outlasts_a_proxy_that_cannot_reach_the_controller(plain):
    job = plain.submit("until [ -e go ]; do sleep 0.05; done")
    with proxy_for(plain) as proxy, ThreadPoolExecutor() as pool:
        client = shoal.Client(f"{proxy.origin}/shoal", plain.token)
        proxy.errors = [502]
        with pytest.raises(shoal.ShoalError, match="answered 502"):
            client.nodes()
        proxy.errors = [502, 503, 504]
        waiting = pool.submit(client.wait, job, TIMEOUT)
        wait_until(lambda: not proxy.errors or waiting.done())
        (plain.directory / "go").touch()
        assert waiting.result().state == "succeeded"


@pytest.mark.parametrize("strips", [True, False], ids=["prefix removed", "prefix kept"])
def test_links_redirects_and_the_cookie_stay_under_the_prefix(prefixed, strips):
    job = prefixed.submit("sleep 600")
    with (
        proxy_for(prefixed, strips=strips) as proxy,
        httpx.Client(base_url=proxy.origin, timeout=TIMEOUT, trust_env=False) as http,
    ):
        assert http.get("/shoal/jobs/").headers["Location"] == "/shoal/sign-in?next=%2Fjobs"
        answer = http.post("/shoal/sign-in", data={"token": prefixed.token, "next": "/jobs"})
        cookie, *options = answer.headers["Set-Cookie"].split("; ")
        assert answer.headers["Location"] == "/shoal/jobs"
        assert {"Path=/shoal", "Secure"} <= set(options)
        http.headers["Cookie"] = cookie  # as a browser would send it to a proxy with TLS
        seen, unseen, forms = set(), {"/shoal/", "/shoal/sign-in"}, set()
        while unseen:
            seen.add(path := unseen.pop())
            text = http.get(path).raise_for_status().text
            unseen |= set(re.findall(r'(?:href|src)="(/[^"#?]*)', text)) - seen
            forms |= set(re.findall(r' action="([^"]*)', text))
        assert {f"/shoal/jobs/{job}", "/shoal/static/refresh.js", "/shoal/openapi.json"} <= seen
        assert all(action.startswith("/shoal/") for action in forms)
        assert http.get("/shoal/openapi.json").json()["servers"] == [{"url": "/shoal"}]
        proof = {"proof": re.search(r'name="proof" value="(\w+)"', http.get("/shoal/").text)[1]}
        cancelled = http.post(f"/shoal/jobs/{job}/cancel", data=proof)
        assert cancelled.headers["Location"] == f"/shoal/jobs/{job}"
        left = http.post("/shoal/sign-out", data=proof)
        assert left.headers["Location"] == "/shoal/sign-in"
        assert "Path=/shoal" in left.headers["Set-Cookie"]
    assert prefixed.wait(job).state == "cancelled"


@pytest.mark.parametrize(
    ("headers", "is_secure"),
    [({}, False), ({"X-Forwarded-Proto": "https"}, True), ({"Forwarded": "proto=https"}, True)],
)
def test_the_cookie_is_secure_if_a_proxy_says_https(plain, headers, is_secure):
    form = {"token": plain.token}
    answer = httpx.post(f"{plain.address}/sign-in", data=form, headers=headers, trust_env=False)
    assert ("Secure" in answer.headers["Set-Cookie"]) == is_secure


@pytest.mark.parametrize(
    ("url", "words"),
    [("/shoal", "as in https://"), ("http://lab.example/jobs", "shoal uses itself")],
)
def test_a_public_address_that_cannot_work_is_refused(tmp_path, url, words):
    assert words in Cluster(tmp_path).refused("up", "--port", 0, "--public-url", url)
