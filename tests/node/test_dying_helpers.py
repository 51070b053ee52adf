"""What happens to a worker when its fork server or its supervisor dies at a bad moment."""

import sys

from support.cli import shoal_run

DIE_AFTER_THE_FIRST_FORK = """
import os, sys

def die():
    if not os.path.exists(mark := os.path.join(os.path.dirname(__file__), "died")):
        os.mkdir(mark)
        os._exit(1)

if "shoal.node.fork_server" in sys.orig_argv:
    os.register_at_fork(after_in_parent=die)
"""
# The kernel frees a process's memory before it closes its files, so a large one is slow to go.
KILL_THE_SUPERVISOR_ONCE = """
import fcntl, mmap, os, time
fcntl.flock(lock := open("lock", "w"), fcntl.LOCK_EX | fcntl.LOCK_NB)
if os.environ["SHOAL_RESTARTS"] == "0":
    memory = mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    time.sleep(2)  # so that it restarts without a delay
    os.kill(os.getppid(), 9)
    time.sleep(600)
"""


def test_a_worker_starts_though_the_fork_server_dies_before_it_answers(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(DIE_AFTER_THE_FIRST_FORK)
    run = shoal_run("--", "echo", "ran", cwd=tmp_path, env={"PYTHONPATH": tmp_path})
    assert (tmp_path / "died").exists()
    assert (run.code, run.stdout) == (0, "ran\n"), run


def test_a_worker_whose_supervisor_dies_is_gone_before_it_starts_again(tmp_path):
    (tmp_path / "first.py").write_text(KILL_THE_SUPERVISOR_ONCE)
    script = '[ "$SHOAL_RESTARTS" = 0 ] && exec "$0" first.py; flock --nonblock lock true'
    flags = ["--mode", "independent", "--max-restarts", 1]
    run = shoal_run(*flags, "--", "sh", "-c", script, sys.executable, cwd=tmp_path)
    assert (run.code, run.count("worker_started")) == (0, 2), run
