"""Tests of valid TOML configs: every key, the defaults, inheritance and tolerated spellings."""

import math
import re
from pathlib import Path

import psutil
import pytest
from msgspec.structs import fields

from shoal.config import Config, load_config
from shoal.errors import ConfigError
from shoal.records.nodes import NodeSpec
from shoal.resources import Resources
from shoal.scheduler.policy import Acl, Preemption, Queue, QueueMapping, Share

ROOT = Path(__file__).parents[3]
GIB = 1 << 30


def test_without_a_file_there_is_one_queue_and_no_node():
    config = load_config(None)
    assert [queue.path for queue in config.policy.root.children] == ["default"]
    assert config == Config()


@pytest.mark.parametrize("text", ["", "# nothing\n", "version = 1", "[queues]", "[nodes.a]"])
def test_a_file_that_names_no_queue_has_the_default_one(load, text):
    assert load(text).policy == Config().policy


def test_every_setting_of_a_queue_has_a_key(queues):
    queue = queues("""
        groups = { ml = ["cy"], ops = ["di"] }
        [queues.a]
        capacity = 100
        max_capacity = { gpus = 8 }
        labels.x = { weight = 2, max_capacity = 50 }
        default_label = "x"
        users = ["ana"]
        groups = ["ml"]
        admins = ["bo"]
        admin_groups = ["ops"]
        stopped = true
        is_parent = true
        ordering = "fair"
        usage_half_life = "2d"
        max_priority = 10
        children_by_priority = true
        priority = 3
        default_job_priority = -2
        min_user_percent = 25
        user_limit_factor = 1.5
        user_weights = { ana = 2 }
        max_allocation = { cpus = 0.5, memory = "2G" }
        max_jobs = 100
        max_running_jobs = 10
        default_time_limit = "1h"
        max_time_limit = "1d"
        max_grace = "10m"
        idle_timeout = "2h"
        protected = true
        protected_within = true
    """)["a"]
    assert queue == Queue(
        path="a",
        shares={
            "": Share(percent=100, max_amount=Resources(gpus=8)),
            "x": Share(weight=2, max_percent=50),
        },
        labels=frozenset("x"),
        default_label="x",
        submitters=Acl(users=frozenset({"ana"}), groups=frozenset({"ml"})),
        admins=Acl(users=frozenset({"bo"}), groups=frozenset({"ops"})),
        stopped=True,
        is_parent=True,
        ordering="fair",
        usage_half_life=2 * 86400,
        children_by_priority=True,
        priority=3,
        default_job_priority=-2,
        min_user_percent=25,
        user_limit_factor=1.5,
        user_weights={"ana": 2},
        max_allocation=Resources(500, 2 * GIB),
        max_jobs=100,
        max_running_jobs=10,
        default_time_limit=3600,
        max_grace=600,
        idle_timeout=7200,
        max_priority=10,
        max_time_limit=86400,
        protected=True,
        protected_within=True,
    )
    assert _left_at_default(queue, Queue(path="")) == ["children"]


def test_every_setting_of_preemption_has_a_key(load):
    preemption = load("""
        [preemption]
        enabled = false
        interval = "500ms"
        grace = 30
        total_per_round = 0.1
        natural_termination_factor = 0.2
        dead_zone = 0.3
        observe_only = true
        select_for_reservations = true
        balance = true
        balance_grace = "1m"
        min_run_time = "00:02:00"
        by_priority = false
    """).policy.preemption
    assert (preemption.interval, preemption.grace, preemption.min_run_time) == (0.5, 30, 120)
    assert _left_at_default(preemption, Preemption()) == []


def _left_at_default(record, default):
    names = [field.name for field in fields(record)]
    return [name for name in names if getattr(record, name) == getattr(default, name)]


@pytest.mark.parametrize("table", ["a.b", '"a.b"', "root.a.b", '"root.a".b'])
def test_a_child_may_be_named_in_several_ways(queues, table):
    found = queues(f"[queues.{table}]\ncapacity = 100\n[queues.a]\ncapacity = 100")
    assert list(found) == ["", "a", "a.b"]
    assert found["a.b"].shares == {"": Share(percent=100)}


@pytest.mark.parametrize(
    ("first", "second", "shares"),
    [
        ("", "", [Share(weight=1), Share(weight=1)]),
        ("capacity = 100", "", [Share(percent=100), Share(percent=0)]),
        ("capacity = '3w'", "weight = 1", [Share(weight=3), Share(weight=1)]),
        ("weight = 3", "capacity = 0", [Share(weight=3), Share(weight=0)]),
        (
            "capacity = { gpus = 2 }",
            "capacity = 0",
            [Share(amount=Resources(gpus=2)), Share(amount=Resources())],
        ),
    ],
)
def test_siblings_end_with_one_kind_of_share(queues, first, second, shares):
    found = queues(f"[queues.a]\n{first}\n[queues.b]\n{second}")
    assert [found[name].shares[""] for name in "ab"] == shares


def test_children_inherit_until_they_say_otherwise(queues):
    found = queues("""
        [queues.root]
        admins = ["root"]
        max_allocation = { cpus = 8, gpus = 4 }
        [queues.a]
        users = ["ana", "bo"]
        protected = true
        max_time_limit = "2h"
        user_limit_factor = 2
        max_jobs = 5
        [queues.a.same]
        [queues.a.other]
        users = ["cy"]
        admins = ["cy"]
        protected = false
        max_time_limit = "none"
        user_limit_factor = "none"
        max_allocation = { gpus = 1 }
    """)
    same, other = found["a.same"], found["a.other"]
    assert (same.submitters.users, other.submitters.users) == ({"ana", "bo"}, {"cy"})
    assert (same.admins.users, other.admins.users) == ({"root"}, {"root", "cy"})
    assert (same.protected, other.protected) == (True, False)
    assert (same.default_time_limit, other.default_time_limit) == (7200, None)
    assert (same.user_limit_factor, other.user_limit_factor) == (2, None)
    assert other.max_allocation == Resources(8000, 0, 1)
    assert same.max_jobs is None


def test_a_label_is_for_the_queues_that_name_it_and_children_that_inherit_it(queues):
    found = queues("""
        [queues.a]
        labels.x.capacity = 100
        labels.y.capacity = 100
        default_label = "y"
        [queues.a.p]
        capacity = 75
        [queues.a.q]
        capacity = 25
        labels.y.capacity = 100
        [queues.b.r]
    """)
    assert {path: queue.labels for path, queue in found.items()} == {
        "": None,
        "a": {"x", "y"},
        "a.p": {"x"},
        "a.q": {"x", "y"},
        "b": set(),
        "b.r": set(),
    }
    assert found["a.p"].shares["x"] == Share(percent=75)
    assert (found["a.p"].default_label, found["a.q"].default_label) == ("", "y")


def test_groups_mappings_and_labels(load):
    config = load("""
        admins = ["ana"]
        mappings_override = true
        mappings = [{ group = "ops", queue = "b" }, { user = "*", queue = "root.a.%user" }]
        groups = { ml = ["ana", "bo"], ops = ["bo"] }
        labels = { x = { exclusive = false }, y = {} }
        [queues.a.b]
    """)
    assert config.admins == {"ana"}
    assert config.groups == {"ana": ("ml",), "bo": ("ml", "ops")}
    assert config.policy.non_exclusive_labels == {"x"}
    assert config.policy.mappings_override
    assert config.policy.mappings == (
        QueueMapping(kind="group", name="ops", queue="a.b"),
        QueueMapping(kind="user", name="%user", queue="a.%user"),
    )


def test_nodes(load):
    big, *small = load("""
        [nodes.big]
        cpus = 1.5
        memory = "8GiB"
        gpus = 2
        label = "x"
        address = "10.0.0.7"
        [nodes.small]
        cpus = 1
        count = 2
    """).nodes
    resources = Resources(1500, 8 * GIB, 2)
    assert big == NodeSpec(name="big", resources=resources, label="x", address="10.0.0.7")
    resources = Resources(1000, psutil.virtual_memory().total)
    assert small == [NodeSpec(name=f"small-{index}", resources=resources) for index in (0, 1)]


def test_queues_can_come_from_xml_files_beside_the_config(write, load):
    grace = "yarn.resourcemanager.monitor.capacity.preemption.max_wait_before_kill"
    write({"root.queues": "a", "root.a.capacity": 100, "queue-mappings": "u:bo:a"}, "queues.xml")
    write({grace: 5000, "yarn.log-aggregation-enable": "true"}, "site.xml")
    config = load("""
        yarn = ["queues.xml", "site.xml"]
        preemption.interval = "2s"
        mappings = [{ user = "ana", queue = "a" }]
        [nodes.n1]
    """)
    assert [queue.path for queue in config.policy.root.children] == ["a"]
    assert config.policy.preemption == Preemption(interval=2, grace=5)
    assert [mapping.name for mapping in config.policy.mappings] == ["ana", "bo"]
    assert [node.name for node in config.nodes] == ["n1"]
    assert config.ignored == ("yarn.log-aggregation-enable",)


@pytest.mark.parametrize(
    ("text", "days"), [("30d", 30), ("2W", 14), ("1 year", 365), ("Forever", math.inf)]
)
def test_retention(load, text, days):
    assert load(f'retention.finished_jobs = "{text}"').keep_jobs == days * 86400


@pytest.mark.parametrize("value", ["30", '"30"', '"6M"', '"6m"', '"6 months"', "true"])
def test_a_retention_that_could_be_shorter_than_meant_is_refused(load, value):
    with pytest.raises(ConfigError, match=r"finished_jobs.*needs a clear unit"):
        load(f"retention.finished_jobs = {value}")


CLEAN = '[queues.a]\nmax_capacity = 100\nusers = ["ana", "bo"]\nordering = "fair"\nprotected = true'


@pytest.mark.parametrize(
    "typed",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("max_capacity", "Max-Capacity").replace("queues", "QUEUES"),
        CLEAN.replace("100", '"100 %"'),
        CLEAN.replace('["ana", "bo"]', '"ana, bo,"'),
        CLEAN.replace('"ana"', '" ana "'),
        CLEAN.replace("fair", "FAIR "),
        CLEAN.replace("true", '"True"'),
    ],
)
def test_a_file_as_people_type_it_means_the_same(load, typed):
    assert typed != CLEAN
    assert load(typed) == load(CLEAN)


def test_the_example_and_the_manual_are_valid(write, load):
    assert len(load_config(ROOT / "examples/cluster.toml").nodes) == 3
    write({"root.queues": "a", "root.a.capacity": 100}, "capacity-scheduler.xml")
    write({}, "yarn-site.xml")
    pages = ("reference/config.md", "yarn.md")
    manual = "".join((ROOT / "docs" / page).read_text() for page in pages)
    blocks = re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)
    assert blocks
    for block in blocks:
        assert load(block) != Config()
