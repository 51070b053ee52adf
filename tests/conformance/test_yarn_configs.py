"""Real capacity-scheduler.xml files give the shares, or the refusal, that YARN's rules give."""

import json
from pathlib import Path

import pytest

from shoal.config import load_config
from shoal.errors import ConfigError
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources
from shoal.scheduler import Scheduler

CASES = Path(__file__).parents[3] / "shared/cases/yarn-configs"
if not CASES.is_dir():
    pytest.skip(f"{CASES} is absent", allow_module_level=True)
EXPECTED = json.loads((CASES / "expected.json").read_text())["files"]


@pytest.mark.parametrize("name", sorted({*EXPECTED, *(path.name for path in CASES.glob("*.xml"))}))
def test_shares_or_refusal(name):
    expected = EXPECTED[name]
    assert (CASES / name).is_file()
    if "rejected" in expected:
        with pytest.raises(ConfigError, match=name):
            load_config(CASES / name)
        return
    scheduler = Scheduler(load_config(CASES / name).policy)
    size = {"vcores": 100, "memory_mb": 102_400} | expected.get("cluster", {})
    resources = Resources.of(size["vcores"], size["memory_mb"] << 20, size.get("gpus", 0))
    scheduler.set_node(NodeSpec(name="all", resources=resources), True)
    leaves = {
        queue.name: {"guaranteed": queue.guaranteed, "maximum": queue.maximum}
        for queue in scheduler.queues()
        if queue.is_leaf and not queue.label
    }
    assert leaves == {
        leaf: pytest.approx(shares, abs=1e-6) for leaf, shares in expected["leaves"].items()
    }
