"""Which states the background checkpointer writes."""

from types import SimpleNamespace

from shoal.training.checkpoint.async_checkpointer import AsyncCheckpointer


def at(rounds):
    return SimpleNamespace(version=SimpleNamespace(rounds=rounds), non_finite=lambda _: None)


def test_a_snapshot_is_judged_by_its_own_iteration_though_training_has_gone_on():
    written = []
    checkpointer = AsyncCheckpointer(at(5), written.append, interval=0)
    for rounds in (0, 1, 1, 2):
        checkpointer.save(at(rounds))
    assert [snapshot.version.rounds for snapshot in written] == [1, 2]
