"""Parts of the soak on a real cluster, with faults planted that the soak must report."""

import os
import shutil
import subprocess
from contextlib import suppress

import psutil
import pytest

from benchmarks.support.loopback import require_confinement
from soak import leaks
from soak.journal import undisturbed
from soak.part import Hang, Part
from soak.workload import witnessed


def failed_checks(violations):
    return {line.partition(":")[0] for line in violations}


@pytest.fixture
def new_part(tmp_path):
    require_confinement()
    before = dict(os.environ)
    yield lambda kind, digests=None: kind(tmp_path, "planted", 0, digests)
    for process in psutil.Process(1).children(recursive=True):  # of this namespace alone
        if process.pid != os.getpid():
            with suppress(psutil.NoSuchProcess):
                process.kill()
    os.environ.clear()
    os.environ.update(before)


def test_each_leak_and_a_job_that_never_ends(new_part):
    (part := new_part(Part)).start()
    testbed, open_files = part.testbed, part.testbed.open_files()
    assert leaks.leaks(testbed, open_files) == []
    part.workload.submit("gang")  # it is never let go, and shares memory
    testbed.client.submit(["sleep", "86400"], gpus=1, queue="owner")
    part.wait_for(lambda: ["a worker"] * (not any(e.what == "ready" for e in part.journal.entries)))
    (testbed.home / "saves" / "99").mkdir(parents=True)
    assert failed_checks(leaks.leaks(testbed, open_files)) == {
        f"leaked_{what}" for what in ("processes", "resources", "memory", "files", "descriptors")
    }
    part.patience = 1
    with pytest.raises(Hang, match=r"gang-2\) is running"):
        part.wait_for(part.unfinished)


class Planted(Part):
    """Its controller forgets a job, and a worker is started a second time behind its back."""

    def disturb(self):
        testbed, workload = self.testbed, self.workload
        twice = workload.submit("independent")
        workload.submit("iterate")
        self.wait_for(lambda: ["a worker"] * (not self._ready(twice)))
        worker = psutil.Process(self._ready(twice)[0].pid)
        copy = worker.environ() | {"SHOAL_RESTARTS": "7"}
        subprocess.run(["sh", "-c", witnessed("true")], env=copy, check=True)
        self.calm()
        testbed.kill()
        files = [*testbed.home.glob("shoal.db*"), *testbed.home.glob("last-job")]
        backup = {path: path.read_bytes() for path in files}
        self._launch()
        workload.submit_brief(hold=True)
        testbed.kill()
        for path, data in backup.items():
            path.write_bytes(data)
        self._launch()
        shutil.copy(__file__, testbed.directory / "up-planted")  # it has the word Traceback

    def _ready(self, job):
        return [e for e in self.journal.entries if (e.what, e.worker.job) == ("ready", job.id)]

    def _launch(self):
        self.testbed.client.close()
        self.testbed.launch()
        self.wait_for(lambda: ["the controller"] * (not self.testbed.answers))


def test_a_lost_job_a_double_run_and_other_bits(new_part):
    result = new_part(Planted, {"iterate": undisturbed("gang")}).run()
    expected = {"lost_jobs", "double_runs", "changed_digests", "tracebacks"}
    assert failed_checks(result["violations"]) == expected, result["violations"]
