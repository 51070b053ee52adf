"""A cluster with run_as_user, and the users of `support.accounts` as its clients."""

import pwd
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path

from support.accounts import PLACE, UIDS
from support.cli import TIMEOUT, wait_until
from support.cluster import cluster_up

RUN_AS_USER = "[security]\nrun_as_user = true\n"
NODES = "[nodes.n1]\ncpus = 4\n[nodes.n2]\ncpus = 4\n"


class User:
    """A user with a token, who submits from their home directory."""

    def __init__(self, cluster, name):
        self.name, self.uid, self.home = name, UIDS[name], PLACE / name
        self.client = cluster.client_of(name)

    def submit(self, command, directory=None, **flags):
        with chdir(directory or self.home):
            words = ["sh", "-c", command] if isinstance(command, str) else command
            return self.client.submit(words, **flags)

    def wait(self, job):
        return self.client.wait(job, TIMEOUT)

    def output(self, command, **flags):
        """Run a job that must succeed, and return its output."""
        status = self.wait(job := self.submit(command, **flags))
        assert status.state == "succeeded", (status.reason, self.client.logs(job))
        return self.client.logs(job)

    def failure(self, command, **flags):
        """Run a job that must fail, and return its reason."""
        status = self.wait(self.submit(command, max_restarts=0, **flags))
        assert status.state == "failed"
        return status.reason

    @contextmanager
    def running(self, first="echo $$", **flags):
        """Yield a job that runs `first` and then waits, with the words that it printed."""
        job = self.submit(f"{first}; exec sleep 600", **flags)
        try:
            yield job, wait_until(lambda: self.client.logs(job)).split()
        finally:
            self.client.cancel(job)
            self.wait(job)


@contextmanager
def shared_cluster(config=RUN_AS_USER + NODES, flags=()):
    """Yield a cluster with `ana` and `bo`, whose SHOAL_HOME anyone may enter."""
    assert pwd.getpwnam("ana").pw_uid == UIDS["ana"], "run this file with `run_with_accounts`"
    directory = Path(tempfile.mkdtemp(dir=PLACE))
    directory.chmod(0o755)
    (home := directory / "state").mkdir()
    env = {"SHOAL_HOME": home, "TMPDIR": PLACE, "OF_THE_AGENT": "only-for-root"}
    with cluster_up(directory, config, flags, env) as cluster:
        cluster.ana, cluster.bo = User(cluster, "ana"), User(cluster, "bo")
        yield cluster
