"""A job's results in a `checkpoint=` directory: who reads them, and when they are not there."""

import os
import signal

import psutil
import pytest
from support.cli import shoal_run, wait_until
from support.cluster import cluster_up, is_alive
from support.counting import output_of, script

from shoal.training.checkpoint.file_format import saved_iterations


def test_a_replaced_leader_reads_every_result_from_the_directory_alone(tmp_path):
    calls = """
        results = [count(np.zeros(1 << 17), n)[0] for n in (2, 0, 3)] + [count(checkpoint=None)]
        if not ATTEMPT:
            os.kill(os.getpid(), signal.SIGKILL)
        sizes = [f.stat().st_size for f in sorted(Path().glob("shoal-*/saves/*/result-*"))]
        print(*results, updates, [size > 1 << 20 for size in sizes])
    """
    run = shoal_run("-n", "1:1", "--", *script(calls), cwd=tmp_path, env={"TMPDIR": tmp_path})
    assert (run.code, run.stdout) == (0, "2.0 0.0 3.0 5 [] [False, True, False, False]\n"), run


@pytest.mark.parametrize(
    ("change", "words"),
    [("os.remove(path)", "is gone"), ("os.rename('other/' + path.name, path)", "another run's")],
)
def test_a_late_worker_refuses_a_result_that_is_gone_or_is_anothers(tmp_path, change, words):
    output_of(tmp_path, "count(100, checkpoint='other')")
    calls = f"""
        count()
        if not ATTEMPT:
            path = Path("saves/call-0.safetensors")
            {change}
            os.kill(os.getpid(), signal.SIGKILL)
    """
    run = shoal_run("-n", "1:1", "--", *script(calls), cwd=tmp_path)
    assert run.code == 1
    assert words in run.stderr, run


def test_workers_with_different_directories_warn_and_use_the_controller(tmp_path):
    calls = """
        result = count(checkpoint=f"saves-{WORKER}-{ATTEMPT}")
        if not ATTEMPT and not WORKER:
            os.kill(os.getpid(), signal.SIGKILL)
        assert result == 5
    """
    run = shoal_run("-n", "2:2", "--", *script(calls), cwd=tmp_path)
    assert run.code == 0, run
    assert run.stderr.count("do not share one checkpoint= directory") == 1
    for name in ("saves-0-0", "saves-1-0"):
        assert os.listdir(tmp_path / name) == ["call-0.safetensors"]


def test_a_job_outlives_a_node_that_froze_while_saving_whose_worker_then_leaves(tmp_path):
    freezing = """
        def hook(event, arguments):
            is_saving = event == "os.rename" and str(arguments[1]).endswith("call-0.safetensors")
            if is_saving and Path("freeze").exists():
                os.rename("freeze", f"frozen-{os.getpid()}")
                os.kill(os.getpid(), signal.SIGSTOP)
        sys.addaudithook(hook)
        def update(state, total):
            time.sleep(0.02)
            return shoal.Done(state) if Path("enough").exists() else state + 1
        def work(state, data):
            Path(f"working-{WORKER}").touch()
            return 0
        shoal.iterate(0, partitions=2, load=int, map=work, update=update, rebalance=False,
                      checkpoint="saves", checkpoint_every=0.1)
        Path("finished").touch()
        wait_for("may-end")
    """
    with cluster_up(tmp_path, "[nodes.a]\ncpus = 1\n[nodes.b]\ncpus = 1") as cluster:
        command = ["sh", "-c", 'exec "$@" 2>"said-$$"', "sh", *script(freezing)]
        job = cluster.submit(command, workers=(1, 2))
        wait_until(lambda: len(list(tmp_path.glob("working-*"))) == 2)
        (tmp_path / "freeze").touch()
        pid = int(wait_until(lambda: list(tmp_path.glob("frozen-*")))[0].name[7:])
        parents, agents = psutil.Process(pid).parents(), cluster.agents()
        node = parents[: max(n for n, parent in enumerate(parents) if parent in agents) + 1]
        try:
            for process in node:
                process.suspend()
            (tmp_path / "enough").touch()
            wait_until((tmp_path / "finished").exists)
            wait_until(lambda: cluster.events(job, "worker_lost"))
            final = (tmp_path / "saves/call-0.safetensors").read_bytes()
            os.kill(pid, signal.SIGCONT)
            wait_until(lambda: not is_alive(pid))
        finally:
            for process in node:
                if process.is_running():
                    process.resume()
        (line,) = (tmp_path / f"said-{pid}").read_text().splitlines()
        assert "replaced, and is leaving" in line
        assert (tmp_path / "saves/call-0.safetensors").read_bytes() == final
        assert saved_iterations(tmp_path / "saves/call-0.safetensors") > 0
        (tmp_path / "may-end").touch()
        assert cluster.wait(job).state == "succeeded"


def test_a_result_whose_writer_died_before_its_commit_is_not_taken_for_anothers(tmp_path):
    dying = """
        def hook(event, arguments):
            is_saved = event == "os.remove" and ".draft-" in str(arguments[0])
            if is_saved and not Path("died").exists():
                Path("died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(hook)
        assert count() == 5
    """
    run = shoal_run("-n", "2:2", "--", *script(dying), cwd=tmp_path)
    assert (run.code, run.count("worker_failed")) == (0, 1), run
    assert saved_iterations(tmp_path / "saves/call-0.safetensors") == 5
