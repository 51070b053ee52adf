"""The workers' own progress bars, which redraw a line, when several share a terminal."""

from support.cli import TIMEOUT, shoal_run, shoal_running, wait_until
from support.cluster import cluster_up
from support.terminal import rows, terminal

TWO_DRAWINGS = r"printf '\rcount 1\rcount 2\n'"


def test_each_workers_bar_is_live_and_leaves_one_row_behind_its_prefix(tmp_path, script):
    worker = script("""
        for count in range(1, 161):
            os.write(2, b"\\rworker %d: %d/160" % (slot, count))
            if count == 80:
                await_file("go")
        os.write(2, b"\\n")
    """)
    with (
        terminal() as (tty, shown),
        shoal_running("-n", 2, *worker, cwd=tmp_path, stdout=tty, stderr=tty) as run,
    ):
        wait_until(lambda: all(b"worker %d: 80/160" % slot in shown for slot in (0, 1)))
        (tmp_path / "go").touch()
        assert run.wait().code == 0
    assert sorted(rows(shown)) == ["[0] worker 0: 160/160", "[1] worker 1: 160/160"]


def test_a_file_gets_every_drawing(tmp_path):
    run = shoal_run("-n", 2, "--", "sh", "-c", TWO_DRAWINGS, cwd=tmp_path)
    assert b"[1] \rcount 1\rcount 2\n" in run.stdout_bytes


def test_logs_keeps_the_prefix_of_a_bar_on_a_terminal(tmp_path):
    with cluster_up(tmp_path, "[nodes.n]\ncpus = 2") as cluster, terminal() as (tty, shown):
        cluster.wait(job := cluster.submit(TWO_DRAWINGS, workers=2))
        assert cluster.popen("logs", job, stdout=tty).wait(TIMEOUT) == 0
    assert rows(shown) == ["[0] count 2", "[1] count 2"]
