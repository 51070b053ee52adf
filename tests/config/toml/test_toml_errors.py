"""Tests of invalid TOML configs: each error names the file, the key and the fix."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shoal.config import load_config
from shoal.errors import ConfigError

A = "[queues.a]\n"


@pytest.mark.parametrize(
    ("text", "key", "fix"),
    [
        (A + "capcity = 100", "queues.a.capcity", "Did you mean capacity?"),
        (A + "maximum-capacity = 100", "queues.a.maximum-capacity", "mean max_capacity?"),
        (A + "state = 'STOPPED'", "queues.a.state", "mean stopped?"),
        ("[queue.a]", "queue", "mean queues?"),
        ("[queues.a.lables.x]\ncapacity = 100", "queues.a.lables", "mean labels?"),
        ("[queues]\ncapacity = 100", "queues.capacity", "[queues.NAME]"),
        ("[[queues]]\nname = 'a'", "queues", "as a table"),
        ("[preemption]\nadmins = ['a']", "preemption.admins", "top of the file"),
        (A + "capacity = 70\n[queues.b]\ncapacity = 20", "queues.b.capacity", "90 (a 70, b 20)"),
        (A + "capacity = 0.7\n[queues.b]\ncapacity = 0.3", "queues.b.capacity", "add up to 100"),
        (A + "capacity = 0", "queues.a.capacity", "add up to 100"),
        (A + "capacity = 100\n[queues.b]\nweight = 1", "queues.a.capacity", "same kind"),
        (A + "capacity = 100\n[queues.aa.c]", "queues.aa.capacity", "Check the queue's name"),
        (A + "capacity = 100\nweight = 1", "queues.a.weight", "Remove one"),
        (A + "capacity = 100\nCapacity = 1", "queues.a.Capacity", "set twice"),
        (A + "capacity = 101", "queues.a.capacity", "from 0 to 100"),
        (A + "capacity = nan", "queues.a.capacity", "from 0 to 100"),
        (A + "capacity = true", "queues.a.capacity", "not a number"),
        (A + "capacity = '12,5'", "queues.a.capacity", "like 1 or 0.5"),
        (A + "capacity = 100\nmax_capacity = 50", "queues.a.max_capacity", "Raise it"),
        (A + "capacity.cpu = 4", "queues.a.capacity", "mean cpus?"),
        (A + "capacity.cpus = 4\nb.capacity.cpus = 5", "queues.a.b.capacity", "Lower their"),
        (A + "capacity.cpus = 4\nb.capacity = 100", "queues.a.b.capacity", "both or neither"),
        (A + "labels.x.capacity = 50", "queues.a.labels.x.capacity", "add up to 100"),
        (A + "b.labels.x.capacity = 100", "queues.a.b.labels", "Add that to queues.a.labels"),
        (A + "default_label = 'x'\n[queues.b.labels.x]", "queues.a.default_label", "Add it to"),
        (A + "stopped = true\nb.stopped = false", "queues.a.b.stopped", "Remove this key"),
        (A + "stopped = 'no'", "queues.a.stopped", "true or false"),
        (A + "users = 'ana bo'", "queues.a.users", "one word for each"),
        (A + "users = 'ana;bo'", "queues.a.users", "one word for each"),
        (A + "groups = ['mll']\n[groups]\nml = []", "queues.a.groups", "mean ml?"),
        (A + "max_jobs = 1.5", "queues.a.max_jobs", "whole number"),
        (A + "max_time_limit = 1\ndefault_time_limit = 2", "queues.a.default_time_limit", "Lower"),
        (A + 'b.weight = 1\n[queues."a.b"]\nweight = 2', 'queues."a.b"', "Join them"),
        ('[queues."a b"]', 'queues."a b"', "letters, digits"),
        ("[queues.root]\ncapacity = 50", "queues.root", "Remove capacity"),
        ("[preemption]\ngrace = '15 parsecs'", "preemption.grace", "like 90s"),
        ("[preemption]\ngrace = -1", "preemption.grace", "like 90s"),
        ("[preemption]\ninterval = 0", "preemption.interval", "from 0.01s"),
        ("[preemption]\ntotal_per_round = 10", "preemption.total_per_round", "to 1"),
        ("[nodes.n]\nmemory = 8", "nodes.n.memory", "needs a unit"),
        ("[nodes.n]\nmemory = 0", "nodes.n.memory", "more than 0"),
        ("[nodes.n]\ncpus = 0", "nodes.n.cpus", "from 0.001"),
        ("[nodes.n]\ncores = 4", "nodes.n.cores", "mean cpus?"),
        ("[nodes.n]\nlabel = 'x,y'", "nodes.n.label", "one name"),
        ("[nodes.n]\nlabel = 'X'\n[queues.a.labels.x]", "nodes.n.label", "mean x?"),
        ("[nodes.n]\naddress = 'host:80'", "nodes.n.address", "only the host"),
        ("[nodes.'../n']", 'nodes."../n"', "letters, digits"),
        ("[nodes.n]\ncount = 2\n[nodes.n-1]", "nodes.n-1", "Rename one"),
        ("[[mappings]]\nuser = 'a'\nqueue = 'defualt'", "mappings[1]", "mean default?"),
        ("[[mappings]]\nqueue = 'default'", "mappings[1]", "a user or a group"),
        ("[mappings]\nana = 'default'", "mappings", "[[mappings]]"),
        ("version = 2\nnew_key = 1", "version", "Upgrade shoal"),
        ("yarn = 'a.xml'\n" + A, "yarn", "Remove this key"),
        ("yarn = 'absent.xml'", "yarn", "absent.xml: cannot be read"),
    ],
)
def test_a_fault_is_named_with_its_fix(refusal, text, key, fix):
    message = refusal(text)
    assert f".toml: {key}: " in message
    assert fix in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param("[preemption]\ngrace = 15s", "'grace = 15s'", id="unquoted"),
        pytest.param("version =\xa01", r"\xa0", id="no-break space"),
        pytest.param("```toml\n[queues.a]\n```", "line 1", id="pasted from a page"),
        pytest.param(A.encode("utf-16"), "Save it as UTF-8", id="UTF-16"),
        pytest.param("#" * (9 << 20), "at most 8 MiB", id="size"),
        pytest.param("a = " + "[" * 100_000, "nested too deeply", id="nested lists"),
        pytest.param("a" + ".a" * 1_000_000 + " = 1", "nested too deeply", id="dotted key"),
        pytest.param("[queues" + ".a" * 21 + "]", "at most 20 deep", id="nested queues"),
        pytest.param("version = " + "9" * 5000, "not valid TOML", id="digits"),
        pytest.param("version = 0x" + "f" * 5000, "out of range", id="hexadecimal digits"),
        pytest.param("nodes.a.count = 10000\nnodes.b = {}", "at most 10000 nodes", id="nodes"),
        pytest.param(
            "".join(f"[queues.q{n}]\n" for n in range(10_001)), "at most 10000 queues", id="queues"
        ),
    ],
)
def test_an_unreadable_or_oversized_file_is_refused(refusal, content, cause):
    assert cause in refusal(content)


@pytest.mark.parametrize("name", ["absent.toml", "."])
def test_a_path_that_is_no_file_is_refused(tmp_path, name):
    with pytest.raises(ConfigError, match="Check the path"):
        load_config(tmp_path / name)


TABLES = "queues queues.a queues.a.b queues.root queues.a.labels.x queues.a.b.labels.x nodes.n"
TABLES += " preemption groups labels.x"
KEYS = "capacity max_capacity weight labels users groups max_allocation user_weights memory count"
KEYS += " grace default_label max_time_limit default_time_limit stopped exclusive"
VALUES = ["100", "0", "-1", "inf", "'2w'", "'x'", "''", "[]", "[[1]]", "{}", "{cpus=1}", "true"]
VALUES += ["2024-01-01", "'none'", "{memory='1G'}", "1e300", "{x={}}"]


@settings(
    max_examples=300,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.dictionaries(
        st.tuples(st.sampled_from(TABLES.split()), st.sampled_from(KEYS.split())),
        st.sampled_from(VALUES),
        max_size=3,
    )
)
def test_any_value_under_any_key_is_read_or_refused_cleanly(write, entries):
    path = write("".join(f"{table}.{key} = {value}\n" for (table, key), value in entries.items()))
    try:
        outcome = load_config(path).policy.root.children[0].path
    except ConfigError as error:
        outcome = str(error).removeprefix(f"{path}: ")
    assert outcome
