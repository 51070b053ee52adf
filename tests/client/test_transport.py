"""The client's HTTP transport, against servers that keep, close or misuse their connections."""

import io
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.cli import TIMEOUT

import shoal
from shoal.client.transport import NoAnswer, Transport, normal_url
from shoal.errors import InvalidArgument, Unavailable

RAW_ANSWERS = {
    "/nothing": b"",
    "/ssh": b"SSH-2.0-OpenSSH\r\n",
    "/cut": b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf",
    "/refuse": b"HTTP/1.1 413 Too Large\r\nContent-Length: 2\r\n\r\nno",
    "/close": b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nbye",
}


class Handler(BaseHTTPRequestHandler):
    """Echoes a request's target and body, or sends one of `RAW_ANSWERS` and closes."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.server.seen.append(self.client_address)
        if self.path in RAW_ANSWERS:
            self.wfile.write(RAW_ANSWERS[self.path])
            self.close_connection = True
            return
        if self.path.startswith("/together"):
            self.server.together.wait(TIMEOUT)
        body = self.path.encode() + self.rfile.read(int(self.headers["Content-Length"]))
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.seen, self.closed, self.together = [], threading.Event(), threading.Barrier(4)

    def close_request(self, request):
        super().close_request(request)
        self.closed.set()


@pytest.fixture
def server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def post(server):
    with closing(Transport(server.url, {}, None, TIMEOUT)) as transport:
        yield lambda path, body=None, **query: transport.request("POST", path, query, body)


def test_a_connection_is_reused_until_the_server_closes_it(server, post):
    assert [post(path).body for path in ("/a", "/b", "/close")] == [b"/a", b"/b", b"bye"]
    assert len(set(server.seen)) == 1
    assert server.closed.wait(TIMEOUT)
    assert post("/c").body == b"/c"


def test_threads_wait_side_by_side_and_each_gets_its_own_answer(post):
    paths = [f"/together{number}" for number in range(12)]
    with ThreadPoolExecutor(4) as pool:
        assert [answer.body.decode() for answer in pool.map(post, paths)] == paths


def test_a_query_and_a_file_arrive_whole(post):
    data = bytes(range(256)) * 1000
    answer = post("/a", io.BytesIO(data), name="é &=", force=True, user=None, label="")
    assert answer.body == b"/a?name=%C3%A9+%26%3D&force=true&label=" + data


def test_a_refusal_before_the_end_of_an_upload_is_read(post):
    assert post("/refuse", io.BytesIO(bytes(32 << 20))).status == 413
    assert post("/a").body == b"/a"


@pytest.mark.parametrize(
    ("path", "cause"), [("/nothing", "closed"), ("/ssh", "not HTTP"), ("/cut", "in the middle")]
)
def test_a_request_without_a_whole_answer_is_not_repeated(server, post, path, cause):
    post("/a")
    with pytest.raises(NoAnswer, match=cause):
        post(path)
    assert len(server.seen) == 2
    assert post("/b").body == b"/b"


def test_a_silent_server_and_an_absent_one(monkeypatch):
    monkeypatch.setattr("shoal.client.connection._TIMEOUT", 0.05)
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        client = shoal.Client(f"127.0.0.1:{listener.getsockname()[1]}")
        with pytest.raises(Unavailable, match=r"cannot reach the controller .* refused"):
            client.nodes()
        listener.listen()
        with pytest.raises(Unavailable, match=r"did not answer: timed out\. "):
            client.nodes()


@pytest.mark.parametrize("user", ["\udcff", "x" * 70_000], ids=["not text", "too long"])
def test_what_cannot_be_sent(server, user):
    with pytest.raises(InvalidArgument, match="cannot be sent"):
        shoal.Client(server.url).jobs(user=user)


def test_addresses_are_made_ascii():
    assert normal_url("HTTP://[::1]:80/") == "http://[::1]:80"
    assert normal_url("https://Bücher.test/a b/%41/") == "https://xn--bcher-kva.test/a%20b/%41"


@pytest.mark.parametrize("text", ["ftp://h", ":1", "h:x", "h:65536", "[::1", "a b", "a\nb", "a..b"])
def test_what_is_no_address(text):
    with pytest.raises(InvalidArgument, match="not a controller's address"):
        shoal.Client(text)
