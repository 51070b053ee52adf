"""What a newcomer does first, with the last commit and outside the checkout: `make test-install`.

Each test makes a virtual environment, so pip needs its index.
"""

import os
import re
import subprocess
import sys
from contextlib import closing

import pytest
from support.cluster import Cluster
from support.manual import ROOT, blocks

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture
def run(tmp_path):
    """Return a function that runs a command in an empty directory, with `venv` first on PATH."""
    (work := tmp_path / "work").mkdir()
    with closing(Cluster(tmp_path)) as cluster:
        outer = ("MAKE", "MFLAGS", "PYTHON", "VENV", "VIRTUAL_ENV")
        env = {name: value for name, value in cluster.env.items() if not name.startswith(outer)}
        # A `shoal` of the checkout must not stand in for one that the install lacks.
        path = [each for each in os.get_exec_path() if not os.path.exists(f"{each}/shoal")]
        env["PATH"] = os.pathsep.join([str(tmp_path / "venv/bin"), *path])

        def run(*command):
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            done = subprocess.run(command, cwd=work, env=env, stdin=subprocess.DEVNULL, **pipes)
            assert done.returncode == 0, done.stdout
            assert "Traceback" not in done.stdout
            return done.stdout

        yield run


@pytest.fixture
def clone(run, tmp_path):
    run("git", "clone", "--quiet", ROOT, tmp_path / "clone")
    return tmp_path / "clone"


def follow(tutorial, run, directory):
    """Save the tutorial's scripts and run its commands, in order. Return what they print."""
    output = ""
    for language, text in blocks(tutorial, exempt=False):
        if language == "python":
            (directory / re.match(r"# (\w+\.py)\n", text)[1]).write_text(text)
        else:
            output += run("bash", "-e", "-o", "pipefail", "-c", text)
    return output


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_tutorial_runs_as_written(source, run, clone, tmp_path):
    tutorial = clone / "docs/tutorial.md"
    extras = re.search(r"pip install \S*(\[[\w,]+\])", tutorial.read_text())[1]
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    url = f"git+file://localhost{clone}"  # older pips refuse a git URL without a host
    if source == "wheel":
        run("pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, clone)
        url = next(tmp_path.glob("shoal-*.whl")).as_uri()
    tested_torch = re.search(r"torch==[\d.]+", (clone / "pyproject.toml").read_text())[0]
    run("pip", "install", f"shoal{extras} @ {url}", tested_torch)
    installed = run("python", "-c", "import shoal; print(shoal.__file__)")
    assert installed.startswith(str(tmp_path / "venv"))

    output = follow(tutorial, run, tmp_path / "work")
    assert "worker_failed" in output
    alone, killed = re.findall(r"(?m)^([0-9a-f]{64})  ", output)
    assert alone == killed


def test_the_demo_runs_in_a_fresh_clone_and_leaves_it_clean(run, clone):
    run("make", "-C", clone, "demo", f"PYTHON={sys.executable}")
    assert run("git", "-C", clone, "status", "--porcelain") == ""
