"""Tests of the watch that orders the start of a step's tasks, and gives up on them."""

from types import SimpleNamespace
from unittest.mock import Mock

from shoal.controller.api.steps.relay import Relay
from shoal.controller.api.steps.watch import Watch
from shoal.records.jobs import WorkerId
from shoal.records.steps import Placement, Step
from shoal.resources import NOTHING


def test_a_node_that_is_slow_to_reconnect_does_not_cost_the_tasks_on_the_others():
    placements = tuple(
        Placement(worker=WorkerId("1", slot, 0), node=node, tasks=1, resources=NOTHING)
        for slot, node in enumerate("ab")
    )
    relay = Relay(Step(job="1", number=0, name="", placements=placements, started_at=0))
    relay.connect_client(Mock(), None)
    nodes = {"a": SimpleNamespace(agent=Mock()), "b": SimpleNamespace(agent=None)}
    cluster = SimpleNamespace(jobs={}, find=lambda _: (None, SimpleNamespace(stopping=None)))
    watch = Watch(relay, "key", cluster, SimpleNamespace(nodes=nodes))
    for _ in range(100):  # each of the job's other steps causes a check when it reconnects
        watch.check()
    assert relay.running == {0, 1}
    nodes["b"].agent = Mock()
    watch.check()
    assert nodes["b"].agent.send.call_args.args[0].task == 1
