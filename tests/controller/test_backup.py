"""`shoal backup` of a running controller, and a controller started from the copy."""

import stat

from support.cluster import cluster_up

import shoal


def test_a_backup_of_a_running_controller_serves_as_its_home(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "data").write_text("shipped")
    copy = tmp_path / "copy"
    with cluster_up(tmp_path) as cluster:
        token = cluster.client.add_token("ana")
        ended = cluster.wait(cluster.submit("true")).id
        held = cluster.client.submit(["cat", "data"], ship=project, hold=True)
        cluster.ok("backup", copy)
        assert "exists" in cluster.refused("backup", copy)
        assert "Nothing was kept" in cluster.refused("backup", tmp_path / "missing/copy")
        assert "no job database" in cluster.refused("backup", "x", env={"SHOAL_HOME": project})
        own_token = cluster.token
    assert stat.S_IMODE(copy.stat().st_mode) == 0o700
    with cluster_up(tmp_path, env={"SHOAL_HOME": str(copy)}) as restored:
        assert restored.token == own_token
        with shoal.Client(restored.address, token) as ana:
            assert ana.status(ended).state == "succeeded"
        restored.client.release(held)
        restored.wait(held)
        assert restored.client.logs(held) == "shipped"
