"""A queue's bound on the priority that its users may ask for."""

import pytest
from support.scheduling import Bench, policy, queue

from shoal.config import load_config
from shoal.errors import Forbidden
from shoal.records.jobs import JobSpec
from shoal.scheduler.policy import Acl


def test_only_admins_may_exceed_max_priority():
    bench = Bench(policy(queue("a", max_priority=10, admins=Acl(users=frozenset({"bo"})))), 4)
    assert bench.add("most", priority=10).priority == 10
    with pytest.raises(Forbidden, match="--priority is 11, but queue 'a' allows at most 10"):
        bench.add("more", priority=11)
    assert bench.add("of the queue's admin", user="bo", priority=11).priority == 11
    spec = JobSpec(command=("true",), queue="a", priority=11)
    assert bench.scheduler.admit("of an admin", 9, "ana", spec, is_admin=True).priority == 11


def test_the_default_priority_is_lowered_to_max_priority():
    bench = Bench(policy(queue("a", max_priority=-1, default_job_priority=5)), 1)
    assert bench.add("job").priority == -1


def test_max_priority_passes_down_from_the_root(tmp_path):
    (path := tmp_path / "cluster.toml").write_text(
        "[queues.root]\nmax_priority = 10\n[queues.a]\n[queues.b]\nmax_priority = 0\n"
        '[queues.c]\nmax_priority = "none"\n'
    )
    assert [q.max_priority for q in load_config(path).policy.root.children] == [10, 0, None]
