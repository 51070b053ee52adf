"""The names that Ray needs in order to call a detached actor that release 0.1.0 started."""

import inspect

import pytest

pytestmark = pytest.mark.ray


def test_the_released_actor_class_imports_from_its_released_module():
    pytest.importorskip("ray")
    from shoal.engines.ray_actor import NodeActor

    assert {"__init__", "serve", "_live"} <= vars(NodeActor).keys()
    assert list(inspect.signature(NodeActor.serve).parameters) == ["self", "host", "port"]
