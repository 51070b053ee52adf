"""The controller's handshake: unauthenticated callers are refused, and disturb no running job."""

import json
import random
import socket
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest
from support.cli import wait_until

from shoal.controller.embedded import embed, node_for
from shoal.protocol import environment, framing, handshake, messages
from shoal.protocol.blocking import Channel
from shoal.records.jobs import JobState, WorkerId
from shoal.submit.submission import describe_job

WORKER = WorkerId("1", 0, 0)
SCRIPT = """
import json, os, time
with open("draft", "w") as file:
    json.dump(dict(os.environ), file)
os.rename("draft", "environment")
while not os.path.exists("go"):
    time.sleep(0.01)
"""


@pytest.fixture
def controller(tmp_path, monkeypatch):
    """Run a controller with one job, and yield the controller's address and the job's secret."""
    monkeypatch.chdir(tmp_path)
    spec = describe_job([sys.executable, "-c", SCRIPT])
    with embed([node_for(spec)]) as jobs:
        job = jobs.submit(spec)
        wait_until(Path("environment").exists)
        variables = json.loads(Path("environment").read_text())
        contact = handshake.Contact.read(Path(variables[environment.CONTACT_FILE]))
        yield contact, variables[environment.SECRET]
        Path("go").touch()
        wait_until(lambda: jobs.status(job).state.is_final)
        status = jobs.status(job)
        assert (status.state, status.workers[0].attempt) == (JobState.SUCCEEDED, 0)


def connect(contact):
    return closing(Channel(socket.create_connection((contact.host, contact.port), 30)))


def assert_turned_away(channel):
    with pytest.raises(ConnectionError):
        channel.receive()


def test_a_jobs_secret_admits_its_workers_and_nobody_else(controller):
    contact, secret = controller
    assert contact.host == "127.0.0.1"
    Channel.dial(contact, secret, "local", WORKER).close()
    for key, worker in [("wrong", WORKER), (secret, WorkerId("2", 0, 0)), (secret, None)]:
        with pytest.raises(ConnectionError):
            Channel.dial(contact, key, "local", worker)


def test_a_proof_cannot_be_replayed(controller):
    contact, secret = controller
    with connect(contact) as first, connect(contact) as second:
        hello = handshake.hello(first.receive()[0], secret, "local", WORKER)
        first.send(hello)
        handshake.check_welcome(first.receive()[0], hello, secret)
        second.receive()
        second.send(hello)
        assert_turned_away(second)


def test_garbage_is_refused(controller, caplog):
    texts = [b"", b"\xff", b"[" * 4000, b'{"type":"Hello"}', b'{"type":"\\ud800"}']
    for garbage in [
        b"GET / HTTP/1.1\r\n\r\n",
        random.Random(0).randbytes(10_000),
        framing.LENGTHS.pack(framing.MAX_HANDSHAKE_BYTES + 1, 0),
        framing.pack(messages.Fatal("no greeting", "")),
        framing.pack(messages.Hello("local", None, "", "é")),
        *(framing.LENGTHS.pack(len(text), 0) + text for text in texts),
    ]:
        with connect(controller[0]) as channel:
            channel.receive()
            with suppress(ConnectionError):
                channel.socket.sendall(garbage)
            assert_turned_away(channel)
    assert not caplog.records


def test_silence_holds_up_nobody_and_is_dropped(controller, monkeypatch):
    contact, secret = controller
    with connect(contact) as silent:
        silent.receive()
        Channel.dial(contact, secret, "local", WORKER).close()
    monkeypatch.setattr(handshake, "TIMEOUT", 0.1)
    with connect(contact) as silent:
        silent.receive()
        assert_turned_away(silent)


def test_a_controller_must_prove_the_secret_too():
    hello = handshake.hello(handshake.challenge(), "secret", "local", None)
    with pytest.raises(ConnectionError, match="does not know the secret"):
        handshake.check_welcome(messages.Welcome(hello.proof), hello, "secret")
