"""Tests of reading YARN's XML: what each key means, and that what YARN refuses is refused."""

import pytest

from shoal.resources import Resources
from shoal.scheduler.policy import Acl, Preemption, Share

PREFIX = "yarn.scheduler.capacity."
PREEMPTION = "yarn.resourcemanager.monitor.capacity.preemption."
LABELS = "accessible-node-labels"
TREE = {
    "root.queues": "a, b",
    "root.a.capacity": 60,
    "root.b.capacity": 40,
    "root.a.queues": "c",
    "root.a.c.capacity": 100,
}
AMOUNTS = TREE | {
    "root.a.capacity": "[memory=4Gi,vcores=4]",
    "root.b.capacity": "[memory-mb=1024, yarn.io/gpu=2, yarn.io/fpga=1]",
    "root.a.c.capacity": "[memory=2048,vcores=2]",
}


def test_keys_left_unset_take_shoals_defaults(load):
    config = load(TREE)
    leaf = config.policy.root.children[1]
    assert leaf.submitters.everyone
    assert (leaf.user_limit_factor, leaf.max_allocation, leaf.max_jobs) == (None, None, None)
    assert leaf.admins == Acl()
    assert config.policy.preemption == Preemption()
    assert config.ignored == ()


def test_keys_without_effect_are_listed(load):
    useless = ["node-locality-delay", "root.gone.capacity", "root.a.user-limit-factor"]
    useless += ["root.b.capacty", "root.capacity"]
    ignored = load(AMOUNTS | dict.fromkeys(useless, 1)).ignored
    expected = [*useless, "root.b.capacity (yarn.io/fpga)"]
    assert sorted(ignored) == sorted(PREFIX + key for key in expected)


def test_amounts(queues):
    found = queues(AMOUNTS | {"root.a.maximum-capacity": "[vcores=8]"})
    assert found["a"].shares[""] == Share(
        amount=Resources(4000, 4 << 30), max_amount=Resources(8000)
    )
    assert found["b"].shares[""].amount == Resources(0, 1 << 30, 2)


def test_the_keys_of_yarn_site(load):
    keys = {
        "monitoring_interval": 3000,
        "max_wait_before_kill": 0,
        "total_preemption_per_round": 0.1,
        "natural_termination_factor": 0.2,
        "max_ignored_over_capacity": 0.3,
        "observe_only": "TRUE",
        "select_based_on_reserved_containers": "true",
        "preemption-to-balance-queue-after-satisfied.enabled": "true",
        "preemption-to-balance-queue-after-satisfied.max-wait-before-kill": 1500,
        "intra-queue-preemption.enabled": "false",
    }
    site = {"yarn.resourcemanager.scheduler.monitor.enable": "false", "yarn.admin.acl": "ana ops"}
    config = load(TREE | site | {PREEMPTION + key: value for key, value in keys.items()})
    assert config.admins == {"ana"}
    assert config.policy.preemption == Preemption(
        enabled=False,
        interval=3,
        grace=0,
        total_per_round=0.1,
        natural_termination_factor=0.2,
        dead_zone=0.3,
        observe_only=True,
        select_for_reservations=True,
        balance=True,
        balance_grace=1.5,
        by_priority=False,
    )


@pytest.mark.parametrize(
    ("keys", "field", "value"),
    [
        ({"root.a.state": "stopped"}, "stopped", True),
        ({"root.disable_preemption": "true"}, "protected", True),
        ({"root.disable_preemption": "true", "root.a.disable_preemption": "false"}, "protected", 0),
        ({"root.a.intra-queue-preemption.disable_preemption": "true"}, "protected_within", True),
        ({"user-limit-factor": 2}, "user_limit_factor", 2),
        ({"user-limit-factor": 2, "root.a.c.user-limit-factor": -1}, "user_limit_factor", None),
        ({"root.a.minimum-user-limit-percent": 20}, "min_user_percent", 100),
        ({"root.a.user-settings.a.b.weight": 2}, "user_weights", {"a.b": 2}),
        ({"root.a.c.ordering-policy": "fair"}, "ordering", "fair"),
        ({"root.a.c.maximum-applications": 7}, "max_jobs", 7),
        ({"max-parallel-apps": 3}, "max_running_jobs", 3),
        ({"root.a.c.auto-queue-creation-v2.enabled": "true"}, "is_leaf", False),
        ({"root.a.maximum-application-lifetime": 60}, "default_time_limit", 60),
        (
            {
                "root.a.maximum-application-lifetime": 60,
                "root.a.c.maximum-application-lifetime": -1,
            },
            "max_time_limit",
            60,
        ),
        (
            {"yarn.scheduler.maximum-allocation-vcores": 4, "root.a.maximum-allocation-mb": 1024},
            "max_allocation",
            Resources(4000, 1 << 30),
        ),
        ({f"root.a.{LABELS}": "x, y"}, "labels", {"x", "y"}),
        ({f"root.a.{LABELS}": " "}, "labels", set()),
        ({f"root.a.{LABELS}": ""}, "labels", None),
        ({"root.a.default-node-label-expression": "x"}, "default_label", "x"),
        ({"root.default-node-label-expression": "x", f"root.a.{LABELS}": "x"}, "default_label", ""),
        ({"root.a.c.maximum-capacity": -1}, "shares", {"": Share(percent=100)}),
        ({"root.a.c.maximum-capacity": 0}, "shares", {"": Share(percent=100, max_percent=0)}),
        ({"yarn.mine": 5, "root.a.c.priority": "${yarn.mine}"}, "priority", 5),
    ],
)
def test_a_leafs_effective_settings(queues, keys, field, value):
    assert getattr(queues(TREE | keys)["a.c"], field) == value


@pytest.mark.parametrize(
    ("root", "parent", "leaf", "allowed"),
    [
        pytest.param("", "", "ana", "ana bo ops", id="nothing is restricted until root is"),
        pytest.param(" ", "", "", "", id="one space is nobody"),
        pytest.param(" ", "bo", "ana", "ana bo", id="an ancestor's list counts"),
        pytest.param(" ", "", " admins", "ops", id="a space comes before groups"),
        pytest.param(" ", "", "ana,bo admins", "ana bo ops", id="users, then groups"),
        pytest.param(" ", "", "\n  *\n", "ana bo ops", id="everyone, on a line of its own"),
    ],
)
def test_who_may_submit(queues, root, parent, leaf, allowed):
    acls = {"root": root, "root.a": parent, "root.a.c": leaf}
    keys = TREE | {f"{path}.acl_submit_applications": acl for path, acl in acls.items()}
    submitters = queues(keys)["a.c"].submitters
    users = {"ana": [], "bo": [], "ops": ["admins"]}
    assert [user for user in users if submitters.allows(user, users[user])] == allowed.split()
    assert queues(keys | {"yarn.acl.enable": "false"})["a.c"].submitters.everyone


def test_mappings_get_full_paths(load):
    rules = "u:ana:c,\n g:ops:root.b , u:%user:a.%primary_group,u:%user:%user"
    mappings = load(TREE | {"queue-mappings": rules}).policy.mappings
    assert [(rule.kind, rule.name, rule.queue) for rule in mappings] == [
        ("user", "ana", "a.c"),
        ("group", "ops", "b"),
        ("user", "%user", "a.%primary_group"),
        ("user", "%user", "%user"),
    ]


@pytest.mark.parametrize(
    "keys",
    [
        {"root.a.capacity": 59.96},
        {"root.a.capacity": "3w", "root.b.capacity": "0.5w"},
        {"root.a.c.capacity": "1w"},
        {"root.a.c.capacity": 0, "root.a.allow-zero-capacity-sum": "true"},
        {"root.a.capacity": 0, "root.b.capacity": 100, "root.a.c.capacity": 0},
        {"root.a.maximum-capacity": 10},
        {f"root.b.{LABELS}.x.capacity": 100},
    ],
)
def test_what_yarn_accepts(queues, keys):
    assert list(queues(TREE | keys)) == ["", "a", "a.c", "b"]


@pytest.mark.parametrize(
    ("keys", "key", "fix"),
    [
        ({"root.queues": ""}, "root.queues", "List the top queues"),
        ({"root.queues": "", "root.queue": "a"}, "root.queues", "root.queue meant"),
        ({"root.queues": "a;b"}, "root.queues", "letters, digits"),
        ({"root.queues": "a,b,a"}, "root.queues", "listed twice"),
        ({"root.a.capacity": "sixty"}, "root.a.capacity", "not a number"),
        ({"root.a.capacity": -1}, "root.a.capacity", "from 0 to 100"),
        ({"root.a.capacity": "10001w"}, "root.a.capacity", "from 0 to 10000"),
        ({"root.a.capacity": 59.9}, "root.b.capacity", "add up to 99.9"),
        ({"root.a.capacity": "1w"}, "root.a.capacity", "same kind"),
        ({"root.a.c.capacity": "[vcores=1]"}, "root.a.c.capacity", "both or neither"),
        ({"root.a.c.capacity": ""}, "root.a.c.capacity", "add up to 0"),
        ({"root.a.capacity": 0, "root.b.capacity": 100}, "root.a.c.capacity", "allow-zero"),
        ({f"root.{LABELS}.x.capacity": 100}, f"root.a.{LABELS}.x.capacity", "remove the keys"),
        ({f"root.a.c.{LABELS}.x.capacity": 100}, f"root.a.{LABELS}.x.capacity", "add up to 0"),
        ({f"root.a.{LABELS}.x.capacity": 100}, f"root.a.c.{LABELS}.x.capacity", "add up to 0"),
        (AMOUNTS | {"root.a.c.capacity": "[vcores=5]"}, "root.a.c.capacity", "Lower their"),
        (AMOUNTS | {"root.a.c.capacity": "[memroy=5]"}, "root.a.c.capacity", "mean memory?"),
        (AMOUNTS | {"root.a.c.capacity": "[memory=50%]"}, "root.a.c.capacity", "not an amount"),
        (AMOUNTS | {"root.a.maximum-capacity": "[vcores=3]"}, "root.a.maximum-capacity", "Raise"),
        (
            AMOUNTS
            | {"root.a.maximum-capacity": "[vcores=4]", "root.a.c.maximum-capacity": "[vcores=5]"},
            "root.a.c.maximum-capacity",
            "Lower it",
        ),
        ({f"root.a.{LABELS}": "x", f"root.a.c.{LABELS}": "y"}, f"root.a.c.{LABELS}", "Add that"),
        ({f"root.a.{LABELS}": "x", f"root.a.c.{LABELS}": "*"}, f"root.a.c.{LABELS}", "Add that"),
        (
            {f"root.b.{LABELS}": "x", "root.b.default-node-label-expression": "y"},
            "root.b.default-node-label-expression",
            "Add it to",
        ),
        ({"root.a.state": "PAUSED"}, "root.a.state", "running, stopped"),
        ({"root.a.state": "STOPPED", "root.a.c.state": "RUNNING"}, "root.a.c.state", "Remove"),
        ({"queue-mappings": "ana:b"}, "queue-mappings", "u:USER:QUEUE"),
        ({"queue-mappings": "u:ana:z"}, "queue-mappings", "no queue 'z'"),
        ({"queue-mappings": "u:ana:a"}, "queue-mappings", "Map to a.c"),
        ({"queue-mappings": "u:%user:%usr"}, "queue-mappings", "mean %user?"),
        (
            {"queue-mappings": "u:ana:c", "root.b.queues": "c", "root.b.c.capacity": 100},
            "queue-mappings",
            "full path: a.c, b.c",
        ),
        (
            {"yarn.scheduler.maximum-allocation-mb": 8, "root.b.maximum-allocation-mb": 9},
            "root.b.maximum-allocation",
            "Lower it",
        ),
        (
            {"root.b.acl_administer_queue": "\n  ana\n"},
            "root.b.acl_administer_queue",
            "right after",
        ),
        ({"root.b.acl_administer_queue": "${who}"}, "root.b.acl_administer_queue", "its value"),
        ({"yarn.a": "${yarn.a}", "root.b.state": "${yarn.a}"}, "root.b.state", "too long"),
    ],
)
def test_what_is_refused(refusal, keys, key, fix):
    message = refusal(TREE | keys)
    assert f".xml: {PREFIX}{key}: " in message
    assert fix in message


@pytest.mark.parametrize(
    "save",
    [
        pytest.param(lambda text: "\ufeff" + text.replace("\n", "\r\n"), id="BOM and CRLF"),
        pytest.param(lambda text: text.encode("utf-16"), id="UTF-16"),
        pytest.param(lambda text: "\n\n" + text, id="empty lines first"),
        pytest.param(lambda text: text.replace("<name>", "<name>\n  "), id="breaks in names"),
        pytest.param(lambda text: text.replace("</value>", "\n </value>"), id="breaks in values"),
        pytest.param(lambda text: text.replace(">60<", ">6<!-- 5 -->0<"), id="a comment"),
        pytest.param(lambda text: text.replace(">60<", "><![CDATA[60]]><"), id="CDATA"),
        pytest.param(lambda text: text.replace("<configuration", '<configuration xmlns="a:b"')),
        pytest.param(
            lambda text: text.replace(">60<", ">1<").replace(
                "</configuration>",
                f"<property><value>60</value><final>true</final>"
                f"<name>{PREFIX}root.a.capacity</name></property></configuration>",
            ),
            id="the last duplicate wins",
        ),
    ],
)
def test_a_file_as_people_save_it_means_the_same(write, load, save):
    assert load(save(write(TREE).read_text()), "saved.xml") == load(TREE)


def test_xml_is_known_by_its_content_too(load):
    assert load(TREE, "scheduler.conf") == load(TREE)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid XML"),
        ("<configuration><property></configuration>", "line 1, column"),
        ('<?xml version="1.0" encoding="nonsense"?><configuration/>', "not valid XML"),
        ("<allocations/>", "Give a capacity-scheduler.xml"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><configuration>&b;</configuration>', "entities"),
        ('<configuration xmlns:xi="a:b"><xi:include href="c"/></configuration>', "not followed"),
        ("<configuration><property><value>1</value></property></configuration>", "needs a <name>"),
        ("<configuration><property><name/><name/></property></configuration>", "one plain <name>"),
        pytest.param(
            "<configuration>" + "<a>" * 100_000 + "</a>" * 100_000 + "</configuration>",
            "root.queues",
            id="deep",
        ),
    ],
)
def test_a_file_that_is_no_configuration_is_refused(refusal, text, cause):
    assert cause in refusal(text, "bad.xml")
