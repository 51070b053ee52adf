"""The `shoal federated` commands, the server's settings, and the packages that each needs."""

import signal
import subprocess
import sys

import pytest
from federated.callers import Caller, assert_fail, bundle, floats, running

from shoal.errors import InvalidArgument, Unavailable
from shoal.federated import FederatedServer


def python(code, *args, without=()):
    block = f"import sys; sys.modules.update(dict.fromkeys({list(without)}))\n"
    command = [sys.executable, "-c", block + code, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def federated(*args, without=()):
    return python("from shoal.cli import main; main()", "federated", *args, without=without)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_from_certificates_to_a_sum_to_a_clean_stop(tmp_path, ending):
    certs = tmp_path / "new" / "certs"
    made = federated("certs", certs, "--parties", 2)
    assert f"{certs}/party-1: for rank 1" in made.stdout, made.stderr
    files = bundle(certs / "server")
    tls = "--cert", files["cert"], "--key", files["key"], "--client-ca", files["ca"]
    with (
        running("--parties=2", *tls, "--tie=0=party-0", "--max-message=1k") as (process, address),
        Caller(address, **bundle(certs / "party-0")) as zero,
        Caller(address, **bundle(certs / "party-1")) as one,
    ):
        assert [floats(call) for call in [zero.add(0, 0, 1), one.add(0, 1, 2)]] == [[3], [3]]
        assert_fail([one.add(1, 1, *range(200))], "RESOURCE_EXHAUSTED", "limit of 1 KiB")
        process.send_signal(ending)
        assert process.wait(30) == 0
        log = process.stderr.read()
    assert "shoal: a job began" in log
    assert "shoal: round 1 failed: rank 1 sent" in log


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "--insecure"),
        (["--insecure", "--tie", "zero"], "RANK=NAME"),
        (["--insecure", "--tie", "0=a", "--tie", "0=b"], "two names"),
        (["--insecure", "--round-timeout", "soon"], "not a duration"),
    ],
)
def test_bad_flags_get_one_line(flags, words):
    run = federated("serve", "--parties=2", "--port=0", *flags)
    assert (run.returncode, run.stderr.count("\n")) == (2, 1), run.stderr
    assert words in run.stderr


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"parties": 0}, "--parties"),
        ({"parties": "2"}, "--parties"),
        ({"port": 65536}, "--port"),
        ({"round_timeout": 0}, "--round-timeout"),
        ({"round_timeout": float("nan")}, "--round-timeout"),
        ({"max_message": 3 << 30}, "--max-message"),
        ({"ties": {0: "a"}}, "--tie needs TLS"),
        ({"host": "a..b"}, "not an address"),
    ],
)
def test_bad_settings(settings, words):
    with pytest.raises(InvalidArgument, match=words):
        FederatedServer(**{"parties": 2, "insecure": True} | settings)


def test_a_port_serves_one_server_at_a_time():
    with FederatedServer(2, insecure=True, max_message=2 << 30) as first:
        with pytest.raises(Unavailable, match="already in use"):
            FederatedServer(2, first.port, insecure=True)
        with Caller(first.address) as caller:
            caller.run_job(2)
    FederatedServer(2, first.port, insecure=True).close()


@pytest.mark.parametrize(
    ("args", "missing"), [(["serve", "--insecure"], "grpc"), (["certs", "new"], "cryptography")]
)
def test_a_missing_extra_gets_one_line(args, missing, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = federated(*args, "--parties=2", without=[missing])
    assert (run.returncode, run.stderr.count("\n")) == (1, 1), run.stderr
    assert 'pip install ".[federated]"' in run.stderr


def test_other_commands_do_not_load_grpc():
    run = python("import shoal.cli", without=["grpc", "google", "cryptography", "shoal.federated"])
    assert run.returncode == 0, run.stderr


def test_the_package_needs_only_numpy_and_grpc():
    code = """
class Only:
    def find_spec(self, name, path, target=None):
        allowed = {"shoal", "numpy", "ml_dtypes", "grpc", "google", "typing_extensions"}
        top = name.partition(".")[0]
        if top not in allowed | sys.stdlib_module_names and not top.startswith("_sysconfig"):
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, Only())
from shoal.federated import *
FederatedServer(2, insecure=True).close()
"""
    run = python(code, without=["msgspec", "cryptography", "click", "rich"])
    assert run.returncode == 0, run.stderr
