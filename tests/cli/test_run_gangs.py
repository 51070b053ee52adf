"""Known failures of collective libraries, tried through `shoal run` and `shoal.world()`."""

import os
import re
import signal
import socket
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
from support.cli import shoal_run, shoal_running, wait_until

from shoal.controller.embedded import embed
from shoal.records.jobs import JobState
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources
from shoal.submit.submission import describe_job

TCP = {"SHOAL_TRANSPORT": "tcp"}
both_transports = pytest.mark.parametrize("env", [{}, TCP], ids=["shm", "tcp"])


def await_success(jobs, job):
    wait_until(lambda: jobs.status(job).state.is_final)
    assert jobs.status(job).state is JobState.SUCCEEDED, jobs.status(job)


@pytest.mark.long
def test_f12_gangs_that_start_together_do_not_mix(tmp_path, script):
    """Two gangs that rendezvous at the same moment, on every attempt, never join each other."""
    worker = script("""
        import socket, numpy as np, shoal
        value, start = int(sys.argv[1]), f"{sys.argv[2]}-{attempt}"
        touch(f"at-{start}-{value}")
        await_file(f"at-{start}-{11 - value}")
        if slot == 0:
            store = socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"])))
        world = shoal.world()
        print(world.allreduce(np.array([value]))[0])
        touch(f"summed-{start}-{value}-{slot}")
        await_file(f"summed-{start}-{value}-{1 - slot}")
        sys.exit(attempt < 3)
    """)
    with ExitStack() as stack:
        for port in (29400, 29500):
            with suppress(OSError):  # another process has the port, which serves as well
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
        gang = partial(shoal_running, "-n", 2, "--max-restarts", 3, *worker, cwd=tmp_path, env=TCP)
        # Five pairs of four attempts, since the backoff grows with each restart of one job.
        for pair in range(5):
            with gang(1, pair) as ones, gang(10, pair) as tens:
                for run, total in [(ones, "2"), (tens, "20")]:
                    assert run.wait().code == 0, run
                    assert "Error" not in run.stderr
                    assert [line.split()[1] for line in run.stdout.splitlines()] == [total] * 8


BAD_HOSTNAME = """
    import socket
    def mislead(real):
        def resolve(host, *rest, **named):
            if host == socket.gethostname():
                if sys.argv[1] == "nothing":
                    raise socket.gaierror(socket.EAI_NONAME, "unknown host")
                host = sys.argv[1]
            return real(host, *rest, **named)
        return resolve
    socket.getaddrinfo = mislead(socket.getaddrinfo)
    socket.gethostbyname = mislead(socket.gethostbyname)
    import numpy as np, psutil, shoal
    world = shoal.world()
    assert world.allreduce(np.ones(1))[0] == 2
    ours = [c for c in psutil.net_connections("tcp") if c.pid == os.getpid()]
    ends = {end.ip for c in ours for end in (c.laddr, c.raddr) if end}
    with open(f"rank-{slot}", "w") as file:
        print(os.environ["MASTER_ADDR"], *ends, file=file)
    world.barrier()
"""


@pytest.mark.parametrize("resolves_to", ["127.0.1.1", "nothing"])
def test_f13_ranks_use_their_nodes_addresses(tmp_path, script, monkeypatch, resolves_to):
    monkeypatch.chdir(tmp_path)
    given = ["127.0.0.2", "127.0.0.3"]
    nodes = [NodeSpec(name=host, resources=Resources.of(1), address=host) for host in given]
    spec = describe_job([*script(BAD_HOSTNAME)[1:], resolves_to], workers=2, env=TCP)
    with embed(nodes) as jobs:
        job = jobs.submit(spec)
        await_success(jobs, job)
        first_node = jobs.status(job).workers[0].node
    for rank in (0, 1):
        master, *ends = Path(f"rank-{rank}").read_text().split()
        assert master == first_node
        assert set(ends) & set(given)
        assert "127.0.1.1" not in ends


def test_f13_one_node_needs_no_address(tmp_path, script):
    run = shoal_run("-n", 2, *script(BAD_HOSTNAME), "nothing", cwd=tmp_path, env=TCP)
    assert run.code == 0, run


UNREACHABLE = """
    import socket, shoal
    from shoal.collective import Listener
    held = socket.socket()
    def listen_unreachably(listener, *args, listen=Listener.__init__, **named):
        listen(listener, *args, **named)
        # The advertised port stays bound, so that it is nobody else's, but refuses every caller.
        listener.socket.close()
        listener.socket = socket.create_server(("127.0.0.1", 0))
        held.bind((listener.endpoint.host, listener.endpoint.port))
        with open(f"address-{slot}", "w") as file:
            file.write(f"{listener.endpoint.host}:{listener.endpoint.port}")
    Listener.__init__ = listen_unreachably
    if sys.argv[1] == "world":
        shoal.world()
    else:
        shoal.iterate(0, partitions=2, load=int, map=max, update=max, iterations=1)
"""


@pytest.mark.parametrize("use", ["world", "iterate"])
def test_f13_a_refused_connection_names_the_address_and_the_setting(tmp_path, script, use):
    run = shoal_run("-n", 2, *script(UNREACHABLE), use, cwd=tmp_path, env=TCP)
    assert run.code == 1, run
    either = "|".join(f"{r} at {(tmp_path / f'address-{r}').read_text()}" for r in (0, 1))
    failure = run.stderr[run.stderr.index("job 1 failed") :]
    assert re.search(f"cannot reach rank ({either}): .*refused.*`address`", failure), run


def test_f13_an_address_that_cannot_be_bound_is_named_with_its_setting(tmp_path, script):
    worker = script("""
        import errno, socket, shoal
        def unassigned(*args, **named):
            raise OSError(errno.EADDRNOTAVAIL, os.strerror(errno.EADDRNOTAVAIL))
        socket.create_server = unassigned
        shoal.world()
    """)
    run = shoal_run("-n", 2, *worker, cwd=tmp_path)
    assert run.code == 1, run
    assert re.search(r"cannot listen on 127\.0\.0\.1: .*`address` setting", run.stderr), run


def test_f13_a_controller_that_cannot_be_reached_is_named_once(tmp_path, script):
    worker = script("""
        import socket, shoal, shoal.training.controller_client
        shoal.training.controller_client._SILENT_SECONDS = 0
        dial, tries = socket.create_connection, []
        def refuse_at_first(address, *rest):
            tries.append(address)
            if len(tries) <= 3:
                raise ConnectionRefusedError("planted")
            return dial(address, *rest)
        socket.create_connection = refuse_at_first
        shoal.iterate(0, partitions=2, load=int, map=max, update=max, iterations=1)
        print("%s:%d" % tries[0])
    """)
    run = shoal_run("-n", "1:1", *worker, cwd=tmp_path)
    assert run.code == 0, run
    assert run.stderr.count(f"cannot reach the controller at {run.stdout.strip()}: planted") == 1


@both_transports
def test_f14_ranks_that_disagree_both_say_what_each_passed(tmp_path, script, env):
    worker = script("""
        import numpy as np, shoal
        try:
            shoal.world().allreduce(np.ones(100_000 - 2 * slot, np.float32))
        except shoal.ShoalError as error:
            print(repr(error).replace(",", ""))
            touch(f"raised-{slot}")
            await_file(f"raised-{1 - slot}")
            raise
    """)
    run = shoal_run("-n", 2, *worker, cwd=tmp_path, env=env)
    assert run.code == 1, run
    assert ["100000" in line and "99998" in line for line in run.stdout.splitlines()] == [True] * 2


@both_transports
def test_f15_views_are_reduced_in_place(tmp_path, script, env):
    worker = script("""
        import numpy as np, shoal
        world = shoal.world()
        for view in (lambda a: a[::2], lambda a: a[:, 1], lambda a: a.T, lambda a: a[::-1]):
            ranks = [np.arange(24.0).reshape(4, 6) + 100 * rank for rank in range(3)]
            mine, expected = ranks[slot].copy(order="CF"[slot == 1]), ranks[slot].copy()
            view(expected)[...] = view(sum(ranks))
            world.allreduce(view(mine))
            np.testing.assert_array_equal(mine, expected)
    """)
    run = shoal_run("-n", 3, *worker, cwd=tmp_path, env=env)
    assert (run.code, run.count("worker_succeeded")) == (0, 3), run


def shared_files(pid):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split(None, 5)[5] for line in lines if "/dev/shm/" in line or "/memfd:" in line}


def test_f16_killed_gangs_leave_no_shared_memory_and_spare_that_of_others(tmp_path, script):
    worker = script("""
        import numpy as np, shoal
        touch(f"{sys.argv[1]}-starting-{attempt}-{slot}")
        world, stop = shoal.world(), np.zeros(1)
        while not stop[0]:
            assert (world.allreduce(np.ones(1 << 20)) == 2).all()
            touch(f"{sys.argv[1]}-running-{attempt}-{slot}")
            time.sleep(0.05)
            stop[0] = os.path.exists("go")
            world.allreduce(stop)
    """)

    def ranks(run, name, stage, attempt):
        def pids():
            return [e["pid"] for e in run.of_type("worker_started") if e["attempt"] == attempt]

        wait_until(lambda: any(tmp_path.glob(f"{name}-{stage}-{attempt}-*")) and len(pids()) == 2)
        return [psutil.Process(pid) for pid in pids()]

    def leaked():
        # Other programs create and remove files in /dev/shm too.
        return {name for name in os.listdir("/dev/shm") if "shoal" in name} - before

    before = set(os.listdir("/dev/shm"))
    flags, env = ("-n", 2, "--max-restarts", 9), {"TMPDIR": tmp_path}

    def kill_five_times_and_then_its_controller(name):
        with shoal_running(*flags, *worker, name, cwd=tmp_path, env=env) as doomed:
            for attempt in range(5):
                for rank in ranks(doomed, name, ["running", "starting"][attempt % 2], attempt):
                    with suppress(psutil.NoSuchProcess):
                        rank.kill()
            last = ranks(doomed, name, "running", 5)
            segments = shared_files(last[0].pid)
            assert segments, "the gang did not use shared memory"
            assert all(segment.endswith("(deleted)") for segment in segments)
            doomed.process.send_signal(signal.SIGKILL)
            wait_until(lambda: not any(rank.is_running() for rank in last))
        assert doomed.count("worker_failed") == 5

    with shoal_running("-n", 2, *worker, "spared", cwd=tmp_path) as spared:
        ranks(spared, "spared", "running", 0)
        # Two jobs, since the backoff grows with each restart of one job.
        kill_five_times_and_then_its_controller("first")
        kill_five_times_and_then_its_controller("second")
        (tmp_path / "go").touch()
        assert spared.wait().code == 0, spared
    wait_until(lambda: not leaked(), timeout=10)
