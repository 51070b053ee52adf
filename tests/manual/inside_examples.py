"""Runs the code blocks of each page of the manual, in order.

The examples listen on fixed ports, so this file runs in a network namespace of its own.
"""

import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from support.cli import TIMEOUT
from support.cluster import Cluster
from support.manual import PAGES, ROOT, blocks, page_name
from support.stand_in_gpus import with_gpus

from benchmarks.support.loopback import require_confinement

YOUR_XML = """<configuration>
<property><name>yarn.scheduler.capacity.root.queues</name><value>default</value></property>
<property><name>yarn.scheduler.capacity.root.default.capacity</name><value>100</value></property>
</configuration>"""
STAND_IN_JUPYTER = """#!/bin/sh
[ "$1 $2 $3" = "lab --no-browser --ip" ] && echo "http://${4:?}:8888/lab?token=0" >&2 && sleep 600
"""


class ManualUser:
    """A user who follows the manual: runs its shell lines, and saves or runs its Python."""

    def __init__(self, directory, cleanup):
        self.directory, self.cleanup = directory, cleanup
        self.env = cleanup.enter_context(closing(Cluster(directory))).env
        self.env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), self.env["PATH"]])
        self.env["OMP_NUM_THREADS"] = "1"  # on a busy machine, torch's threads spin for each other

    def add_stand_ins(self):
        """Give the machine a GPU's driver and a `jupyter` command, neither of them real."""
        (jupyter := self.directory / "bin/jupyter").parent.mkdir()
        jupyter.write_text(STAND_IN_JUPYTER)
        jupyter.chmod(0o755)
        self.env["PATH"] = os.pathsep.join([str(jupyter.parent), self.env["PATH"]])
        self.env.pop("CUDA_VISIBLE_DEVICES", None)
        self.env |= with_gpus(self.directory, count=1)

    def run(self, line):
        if line.startswith("cd "):
            self.directory /= line.removeprefix("cd ")
            return
        if line.startswith("export "):
            name, _, value = line.removeprefix("export ").partition("=")
            echo = f'value={value}; printf %s "$value"'
            self.env[name] = subprocess.check_output(echo, shell=True, env=self.env, text=True)
            return
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        shell = subprocess.Popen(
            f"exec {line}",
            shell=True,
            stdin=subprocess.DEVNULL,
            cwd=self.directory,
            env=self.env,
            **pipes,
        )
        self.cleanup.enter_context(shell)
        self.cleanup.callback(shell.kill)
        if re.match(r"shoal (up|federated serve)\b", line):
            assert any("is up at" in output for output in shell.stdout), line
        else:
            output = shell.communicate(timeout=TIMEOUT)[0]
            assert shell.returncode == 0, f"{line}\n{output}"
            assert "Traceback" not in output

    def save(self, code):
        """Save a Python block under the file name in its first comment, or run it if unnamed."""
        named = re.match(r"# (\w+\.py)\n", code)
        (self.directory / (named[1] if named else "example.py")).write_text(code)
        if not named:
            self.run("python example.py")


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, exempt=False)], ids=page_name)
def test_the_examples_run(page, tmp_path):
    require_confinement()
    if page.stem == "transformers":
        pytest.importorskip("transformers")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "capacity-scheduler.xml").write_text(YOUR_XML)
    with ExitStack() as cleanup:
        user = ManualUser(tmp_path, cleanup)
        if page.stem == "recipes":
            user.add_stand_ins()
        for language, text in blocks(page, exempt=False):
            if language == "python":
                user.save(text)
            elif script := re.match(r"#!.*\n# (\S+)\n", text):
                (user.directory / script[1]).write_text(text)
            else:
                for line in text.replace("\\\n", "").splitlines():
                    user.run(line)
