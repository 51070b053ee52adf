"""How gang, elastic and independent jobs handle a failed worker, and what `shoal run` reports."""

import json

import pytest
from support.cli import shoal_run, shoal_running, wait_until


def starts(run):
    return sorted((event["worker"], event["attempt"]) for event in run.of_type("worker_started"))


@pytest.mark.parametrize(
    ("death", "blame", "words", "code"),
    [
        ("sys.exit(3)", {"exit_code": 3}, "exited with code 3", 3),
        ("os.kill(os.getpid(), 9)", {"signal": 9}, "was killed by SIGKILL (signal 9)", 137),
    ],
)
def test_f3_a_failed_rank_stops_the_gang_and_is_blamed(tmp_path, script, death, blame, words, code):
    worker = script(f"""
        if slot == 0:
            touch("asleep")
            time.sleep(600)
        await_file("asleep")
        for number in range(30):
            print("line", number)
        {death}
    """)
    run = shoal_run("-n", 2, *worker, cwd=tmp_path)
    assert run.code == code, run
    (failed,), (stopped,) = run.of_type("worker_failed"), run.of_type("worker_stopped")
    assert failed.items() >= {"worker": 1, **blame}.items()
    assert stopped["worker"] == 0
    last_lines = "".join(f"    line {number}\n" for number in range(10, 30))
    assert run.stderr.endswith(
        f"shoal: job 1 failed: worker 1 {words}\n  last lines of worker 1:\n{last_lines}"
    )


def test_a_gang_restarts_whole_with_torchruns_variables_and_a_fresh_port(tmp_path, script):
    worker = script("""
        import socket
        if slot == 0:
            address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            store = socket.create_server(address)
        with open(f"env-{attempt}-{slot}", "w") as file:
            json.dump(dict(os.environ), file)
        touch(f"up-{attempt}-{slot}")
        await_file(f"up-{attempt}-{1 - slot}")
        if attempt < 2:
            sys.exit(1) if slot == attempt else time.sleep(600)
    """)
    run = shoal_run("-n", 2, "--max-restarts", 1, *worker, cwd=tmp_path)
    assert run.code == 0, run
    assert (run.count("worker_failed"), run.count("worker_stopped")) == (2, 2)
    ports = set()
    for attempt in range(3):
        ranks = [json.loads((tmp_path / f"env-{attempt}-{rank}").read_text()) for rank in (0, 1)]
        for rank, variables in enumerate(ranks):
            expected = {
                "RANK": rank,
                "LOCAL_RANK": rank,
                "WORLD_SIZE": 2,
                "LOCAL_WORLD_SIZE": 2,
                "GROUP_RANK": 0,
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": ranks[0]["MASTER_PORT"],
                "TORCHELASTIC_RESTART_COUNT": attempt,
            }
            assert {k: variables[k] for k in expected} == {k: str(v) for k, v in expected.items()}
        ports.add(ranks[0]["MASTER_PORT"])
    assert len(ports) == 3


@pytest.mark.parametrize("flags", [("-n", "2:3"), ("-n", 3, "--mode", "independent")])
def test_outside_a_gang_only_the_failed_worker_restarts(tmp_path, script, flags):
    worker = script("""
        if slot == 1 and attempt < 2:
            sys.exit(1)
        await_file("go")
    """)
    with shoal_running(*flags, "--max-restarts", 2, *worker, cwd=tmp_path) as run:
        wait_until(lambda: "worker 1 starts again (restart 2)" in run.stderr)
        (tmp_path / "go").touch()
        assert run.wait().code == 0, run
    assert starts(run) == [(0, 0), (1, 0), (1, 1), (1, 2), (2, 0)]


def test_an_elastic_worker_has_three_restarts_and_then_fails_the_job(tmp_path):
    worker = '[ "$SHOAL_WORKER" = 1 ] && exit 5; sleep 600'
    run = shoal_run("-n", "1:2", "--", "sh", "-c", worker, cwd=tmp_path)
    assert run.code == 5, run
    assert (run.count("worker_failed"), run.count("worker_stopped")) == (4, 1)
    assert "failed 4 times, and --max-restarts allows 3 restarts" in run.stderr


def test_independent_workers_finish_although_one_has_failed(tmp_path, script):
    worker = script("sys.exit(4) if slot == 0 else await_file('go')")
    with shoal_running("-n", 2, "--mode", "independent", *worker, cwd=tmp_path) as run:
        wait_until(lambda: run.count("worker_failed"))
        (tmp_path / "go").touch()
        assert run.wait().code == 4, run
    assert run.count("worker_succeeded") == 1


def test_events_are_written_while_the_job_runs(tmp_path, script):
    with shoal_running(*script("print(os.getpid()); await_file('go')"), cwd=tmp_path) as run:
        (started,) = wait_until(lambda: run.of_type("worker_started"))
        (tmp_path / "go").touch()
        run.wait()
    assert started.items() >= {"job": "1", "worker": 0, "pid": int(run.stdout)}.items()
    assert [(event["seq"], event["type"]) for event in run.events] == list(
        enumerate(["job_submitted", "worker_started", "worker_succeeded", "job_succeeded"], 1)
    )


def test_the_time_limit_ends_a_job_without_a_restart(tmp_path):
    run = shoal_run("--time-limit", "3s", "--max-restarts", 2, "--", "sleep", 600, cwd=tmp_path)
    assert run.code == 1, run
    assert "time limit of 3s" in run.stderr
    assert starts(run) == [(0, 0)]


@pytest.mark.parametrize(("limit", "code"), [("64MiB", 137), ("1G", 0)])
def test_the_memory_limit_covers_a_workers_children(tmp_path, script, limit, code):
    worker = script(f"""
        if os.fork() == 0:
            held = b"x" * (128 << 20)
            time.sleep({600 if code else 0.6})
        else:
            os.wait()
    """)
    run = shoal_run("--memory", limit, *worker, cwd=tmp_path)
    assert run.code == code, run
    assert ("over its limit of 64 MiB" in run.stderr) == bool(code)
