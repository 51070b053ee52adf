"""`--nodes` and `max_priority` on a real cluster, through a restart and into an export."""

from support.cluster import cluster_up

from shoal.simulate.traces import read_trace

CONFIG = "[nodes.n]\ncpus = 2\ncount = 2\n[queues.default]\nmax_priority = 10\n"


def test_a_waiting_gang_keeps_its_shape_and_only_an_admin_exceeds_max_priority(tmp_path):
    with cluster_up(tmp_path, CONFIG) as cluster:
        as_ana = {"SHOAL_TOKEN": cluster.client.add_token("ana")}
        refusal = cluster.refused("submit", "--priority", 11, "--", "true", env=as_ana)
        assert "queue 'default' allows at most 10" in refusal
        blocker = cluster.submit("sleep 600", workers=2, priority=11)
        cluster.await_running(blocker, 2)
        gang = cluster.submit("true", nodes=2)
        cluster.restart()
        assert "(1 on each of 2 nodes)" in cluster.ok("why", gang)
        assert "2, with the workers spread evenly" in cluster.ok("status", gang)
        cluster.client.cancel(blocker)
        assert len({worker.node for worker in cluster.wait(gang).workers}) == 2

        cluster.wait(cluster.submit("true", array="0-2%2"))
        (history := tmp_path / "history.csv").write_text(cluster.ok("export"))
    traced = [(job.nodes, job.array) for job in read_trace(history).jobs]
    assert traced == [(None, None), (2, None), *[(None, None)] * 3]  # a row for each element
