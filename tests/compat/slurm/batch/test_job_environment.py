"""The names that a job is given: of its files, its hosts and its variables."""

import socket

import pytest

from shoal.compat.slurm.batch import file_names, hosts
from shoal.compat.slurm.batch.details import Details
from shoal.compat.slurm.batch.job_variables import script_variables
from shoal.compat.slurm.syntax import hostlists
from shoal.compat.slurm.syntax.ids import numeric_id
from shoal.records.batch import PUBLIC, HeldNode, RunInfo
from shoal.resources import Resources


def node(name, cpus=2, address="127.0.0.1", gpus=()):
    return HeldNode(name, address, Resources.of(cpus, 0, len(gpus)), gpus)


@pytest.mark.parametrize(
    ("pattern", "job", "step", "path"),
    [
        ("%x-%u-%j.out", "12", None, "a%j-ana-12.out"),
        ("%A_%a", "12", None, "12_4294967294"),
        ("%A_%4a", "12_7", None, "12_0007"),
        ("%j", "12_7", None, str(numeric_id("12_7"))),
        ("%J %s", "12", None, "12 batch"),
        ("%4J %2s %t %n %N", "12", 3, "0012.3 03 5 1 gpu1"),
        ("%99j", "12", None, "0000000012"),
        ("100%% %q %", "12", None, "100% %q %"),
        (r"a\%j-%j", "12", None, "a%j-%j"),
    ],
)
def test_file_name_patterns(pattern, job, step, path):
    fields = {"name": "a%j", "user": "ana", "host": "gpu1", "node": 1, "task": 5}
    assert file_names.expand(pattern, job=job, step=step, **fields) == path


def test_the_nodes_of_one_machine_have_distinct_hosts_that_resolve_and_lead_back():
    nodes = [node(name) for name in ("shoal-n", "shoal-n0", "shoal-n1", "shoal-n01", "shoal-n300")]
    names = [hosts.host_of(each) for each in nodes]
    assert hostlists.expand(hostlists.fold(names)) == names
    assert len(set(map(socket.gethostbyname, names))) == len(nodes)
    for each, name in zip(nodes, names, strict=True):
        assert hosts.node_of(name, nodes) == hosts.node_of(each.name, nodes) == each.name
    assert hosts.node_of("elsewhere", nodes) is None
    assert hosts.host_of(node("localhost")) == "localhost"


def test_a_remote_node_keeps_its_name_only_if_that_leads_to_it(monkeypatch):
    monkeypatch.setattr(hosts, "_addresses", lambda name: {"gpu1": {"192.0.2.1"}}.get(name, ()))
    assert hosts.host_of(node("gpu1", address="192.0.2.1")) == "gpu1"
    assert hosts.host_of(node("gpu2", address="192.0.2.2")) == "192.0.2.2"


def test_the_variables_of_a_requeued_element():
    details = Details(tasks=(2, 2, 1), variables={"SLURM_NTASKS": "5"})
    nodes = node("a", gpus=("1", "3")), node("b"), node("c", 4)
    run = RunInfo(
        job="12_4",
        name="x",
        user="ana",
        queue="lab",
        nodes=nodes,
        requeues=2,
        array="0-9:4%2",
        annotations=details.to_annotations(),
    )
    variables = {k.removeprefix("SLURM_"): v for k, v in script_variables(run).items()}
    expected = {
        "NTASKS": "5",
        "TASKS_PER_NODE": "2(x2),1",
        "JOB_CPUS_PER_NODE": "2(x2),4",
        "JOB_GPUS": "1,3",
        "GPUS_ON_NODE": "2",
        "JOB_PARTITION": "lab",
        "RESTART_COUNT": "2",
        "ARRAY_JOB_ID": "12",
        "ARRAY_TASK_ID": "4",
        "ARRAY_TASK_COUNT": "3",
        "ARRAY_TASK_MIN": "0",
        "ARRAY_TASK_MAX": "8",
        "ARRAY_TASK_STEP": "4",
    }
    assert {name: variables.get(name) for name in expected} == expected


def test_details_are_stored_whole_and_only_harmless_ones_in_public():
    details = Details(partition="gpu", comment="secret", stdout="caf\udce9.out")
    stored = details.to_annotations()
    assert Details.of(stored) == details
    public = {key: value for key, value in stored.items() if key.startswith(PUBLIC)}
    assert Details.of(public) == Details(partition="gpu")
    assert Details.of(dict.fromkeys(stored, "not JSON")) == Details()
