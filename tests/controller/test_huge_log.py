"""Tests that a 500 MB log can be tailed and streamed with little memory in the controller.

The speed of the tail is measured by `benchmarks/cluster.py`, and not here.
"""

import subprocess
from pathlib import Path

from support.cli import TIMEOUT

MB = 1_000_000


def peak_memory(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def test_f7_a_huge_log_is_read_in_pieces(up):
    cluster = up("[nodes.n]\ncpus = 2")
    job = cluster.submit(f"""
        yes {"y" * 99} | head -c {450 * MB}
        head -c {50 * MB} /dev/zero | tr '\\0' x
        echo; seq 20
    """)
    assert cluster.wait(job).state == "succeeded"
    ending = "".join(f"{number}\n" for number in range(1, 21))
    before = peak_memory(cluster.process.pid)

    tail = cluster.shoal("logs", job, "--tail", 20)
    assert (tail.stdout, tail.stderr) == (ending, "")
    tail = cluster.shoal("logs", job, "--tail", 21)
    assert tail.stdout.endswith(f"xxx\n{ending}")
    assert "cut to their last 1 MiB" in tail.stderr

    with cluster.popen("logs", job, stdout=subprocess.PIPE) as copier:
        size = len(copier.stdout.read(10 * MB))
        assert cluster.wait(cluster.submit("true")).state == "succeeded"
        while piece := copier.stdout.read(MB):
            size, last = size + len(piece), piece
        assert copier.wait(TIMEOUT) == 0
    assert size == 500 * MB + 1 + len(ending)
    assert last.endswith(ending.encode())
    assert peak_memory(cluster.process.pid) - before < 50 * MB
