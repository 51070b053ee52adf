"""Each page's examples, in order. They listen on fixed ports, and so need a namespace."""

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
from support.manual import PAGES, ROOT, blocks

from benchmarks.loopback import require_confinement

YOUR_XML = """<configuration>
<property><name>yarn.scheduler.capacity.root.queues</name><value>default</value></property>
<property><name>yarn.scheduler.capacity.root.default.capacity</name><value>100</value></property>
</configuration>"""


class Reader:
    def __init__(self, folder, cleanup):
        self.folder, self.cleanup = folder, cleanup
        self.env = cleanup.enter_context(closing(Cluster(folder))).env
        self.env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), self.env["PATH"]])

    def type(self, line):
        if line.startswith("cd "):
            self.folder /= line.removeprefix("cd ")
            return
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        shell = subprocess.Popen(f"exec {line}", shell=True, cwd=self.folder, env=self.env, **pipes)
        self.cleanup.enter_context(shell)
        self.cleanup.callback(shell.kill)
        if line.startswith(("shoal up", "shoal federated serve")):
            assert any("is up at" in said for said in shell.stdout), line
        else:
            said = shell.communicate(timeout=TIMEOUT)[0]
            assert shell.returncode == 0, f"{line}\n{said}"
            assert "Traceback" not in said

    def save(self, code):
        named = re.match(r"# (\w+\.py)\n", code)
        (self.folder / (named[1] if named else "example.py")).write_text(code)
        if not named:
            self.type("python example.py")


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, exempt=False)], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path):
    require_confinement()
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "capacity-scheduler.xml").write_text(YOUR_XML)
    with ExitStack() as cleanup:
        reader = Reader(tmp_path, cleanup)
        for language, text in blocks(page, exempt=False):
            if language == "python":
                reader.save(text)
            else:
                for line in text.replace("\\\n", "").splitlines():
                    reader.type(line)
