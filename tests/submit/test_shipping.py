"""Shipping a directory with `--ship`: what is packed, the limits, and the download on a node."""

import fcntl
import os
import subprocess
import tarfile
from contextlib import contextmanager

import pytest
from support.cli import shoal_run, wait_until
from support.cluster import cluster_up

from shoal.errors import InvalidArgument
from shoal.node.files import NodeFiles
from shoal.records.jobs import WorkerId
from shoal.submit import shipping


def make(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())


def shipped(directory):
    with shipping.packed(directory) as file, tarfile.open(fileobj=file) as archive:
        return sorted(entry.name for entry in archive if not entry.isdir())


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
@pytest.mark.parametrize("part", [".", "app"])
def test_what_is_shipped_is_what_git_would_add(tmp_path, part, saved):
    names = "a.log keep.log top build/x build/keep.log doc/x.pdf doc/deep/y.pdf größe.py"
    make(tmp_path, {f"{base}{name}": "" for base in ("", "app/") for name in names.split()})
    rules = "*.log\n!keep.log\n\n# a comment\n/top\nbuild/\napp/doc/*.pdf\n"
    make(tmp_path, {".gitignore": saved(rules), "app/.gitignore": saved("!a.log\nkeep.log\n")})
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    listing = ["git", "ls-files", "-z", "--others", "--exclude-per-directory=.gitignore"]
    expected = subprocess.check_output(listing, cwd=tmp_path / part, text=True).split("\0")[:-1]
    assert shipped(tmp_path / part) == sorted(expected)


def test_a_job_runs_in_a_copy_with_its_modes_and_links(tmp_path):
    make(tmp_path, {"outside": "far\n", "code/lib/x": "near\n", "code/__pycache__/y": ""})
    make(tmp_path, {"code/go": "#!/bin/sh\ncat file linked/x; ls; touch made"})
    code = tmp_path / "code"
    (code / "go").chmod(0o755)
    (code / "file").symlink_to(tmp_path / "outside")
    (code / "linked").symlink_to(code / "lib")
    (code / "broken").symlink_to("nowhere")
    os.mkfifo(code / "pipe")
    run = shoal_run("--ship", "code", "--", "./go", cwd=tmp_path)
    assert run.stdout.split() == ["far", "near", "file", "go", "lib", "linked"], run
    assert not (code / "made").exists()


def test_a_directory_past_the_limit_is_refused_with_its_largest_file(tmp_path):
    make(tmp_path, {"train.py": "", "data/huge": ""})
    os.truncate(tmp_path / "data/huge", 513 << 20)
    with pytest.raises(InvalidArgument, match=r"at most 512 MiB.*data/huge.*\.gitignore"):
        shipped(tmp_path)


def test_a_missing_directory_and_a_link_out_of_it_are_refused(tmp_path):
    with pytest.raises(InvalidArgument, match="no such directory"):
        shipped(tmp_path / "code")
    (tmp_path / "up").symlink_to("..")
    with pytest.raises(InvalidArgument, match="links to a directory outside"):
        shipped(tmp_path)


@contextmanager
def blocked_before_download(cluster, command):
    """Yield a job whose worker is blocked, as while another worker downloads the directory."""
    make(cluster.directory, {"code/data": "shipped"})
    (node,) = cluster.home.glob("nodes/*")
    files = NodeFiles(node)
    files.job("1").mkdir(parents=True)
    with files.shipped("1").with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        job = cluster.client.submit(command, ship=cluster.directory / "code")
        wait_until(files.log(WorkerId(job, 0, 0)).exists)
        yield job


def test_a_job_that_is_cancelled_before_its_directory_arrives_ends_at_once_and_never_runs(tmp_path):
    with cluster_up(tmp_path) as cluster, blocked_before_download(cluster, ["true"]) as job:
        cluster.client.cancel(job)
        assert cluster.wait(job).state == "cancelled"
        assert cluster.events(job, "worker_stopped")
        assert not cluster.events(job, "worker_started")


def test_a_download_waits_for_a_controller_that_was_killed(tmp_path):
    with cluster_up(tmp_path) as cluster:
        with blocked_before_download(cluster, ["cat", "data"]) as job:
            cluster.kill()
        cluster.start()
        assert cluster.wait(job).state == "succeeded"
        assert cluster.client.logs(job) == "shipped"
