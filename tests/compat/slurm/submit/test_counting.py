"""From a job's options to its nodes, tasks and resources, and to the site's queues and labels."""

import pytest

from shoal.compat.slurm.messages import UsageError
from shoal.compat.slurm.submit import options
from shoal.compat.slurm.submit.counting import Room, count
from shoal.compat.slurm.submit.request import read_request
from shoal.compat.slurm.submit.site import Site
from shoal.compat.slurm.syntax import getopt
from shoal.protocol.api import Amount, NodeStatus
from shoal.protocol.site import LeafQueue, SiteInfo
from shoal.records.destinations import Destination
from shoal.resources import Resources

GIB = 1 << 30
NODE = Resources.of(8, 32 * GIB, 4)
ROOMS = [Room(NODE, NODE)] * 3 + [Room(NODE, Resources())]


def request(line, **variables):
    given = getopt.parse(line.split(), options.flags_of("sbatch")).given
    return read_request("sbatch", [*options.from_environment("sbatch", variables), *given])


@pytest.mark.parametrize(
    ("line", "tasks", "cpus", "gib", "gpus"),  # the resources are those of each node
    [
        ("", (1,), 1, 0, 0),
        ("-N 2 --ntasks-per-node 3 -c 2 --mem 4G", (3, 3), 6, 4, 0),
        ("-n 8 --gres gpu:1", (8,), 8, 0, 1),
        ("-n 10 --gres gpu:1", (5, 5), 5, 0, 1),
        ("-n 4 --mem-per-cpu 16G", (2, 2), 2, 32, 0),
        ("-N 2 -n 5", (3, 2), 3, 0, 0),
        ("-n 5 --ntasks-per-node 2", (2, 2, 1), 2, 0, 0),
        ("-N 2 -n 2 --ntasks-per-node 4", (1, 1), 1, 0, 0),
        ("-N 4 -n 2", (1, 1), 1, 0, 0),
        ("-N 2-4", (1, 1, 1), 1, 0, 0),
        ("-N 1-4 -n 9", (5, 4), 5, 0, 0),
        ("-G 8", (1, 1), 1, 0, 4),
        ("-G 4 --gpus-per-node 2", (1, 1), 1, 0, 2),
        ("-G 4 --gpus-per-task 2", (2,), 2, 0, 4),
        ("-n 6 --gpus-per-task 1", (3, 3), 3, 0, 3),
        ("-G 2 --ntasks-per-gpu 2", (4,), 4, 0, 2),
        ("-n 4 --ntasks-per-gpu 2", (4,), 4, 0, 2),
        ("--gres gpu:2 --cpus-per-gpu 3 --mem-per-gpu 5G", (1,), 6, 10, 2),
        ("--gpus-per-node 0 --mincpus 4", (1,), 4, 0, 0),
        ("--mem 0", (1,), 1, 32, 0),
        ("--exclusive --mem-per-cpu 1G", (1,), 1, 8, 0),
        ("-n 100", (100,), 100, 0, 0),
    ],
)
def test_a_request_is_laid_out(line, tasks, cpus, gib, gpus):
    layout = count(request(line), ROOMS)
    assert (layout.tasks, layout.resources) == (tasks, Resources.of(cpus, gib * GIB, gpus))


@pytest.mark.parametrize(
    ("line", "notice"),
    [
        ("-N 4 -n 2", "setting nnodes to 2"),
        ("-N 2-4", "fixed at submission, at 3"),
        ("-N 2 -G 3", "gets 4 GPUs"),
        ("--cpus-per-gpu 1", "asks for no GPU"),
        ("--gres gpu:1,nvme:5", "--gres=nvme:5 is ignored"),
        ("--gres gpu:1 --gpus-per-node 2", "--gpus-per-node is ignored"),
        ("--exclusive=user", "--exclusive=user is ignored"),
        ("--mail-type END --mail-user a --wckey b", "--mail-type and --mail-user are ignored"),
    ],
)
def test_what_is_not_given_as_asked_has_a_notice(line, notice):
    asked = request(line)
    assert [notice in each for each in asked.notices + count(asked, ROOMS).notices] == [True]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--mem 1G --mem-per-gpu 1G", "mutually exclusive"),
        ("-c 2 --cpus-per-gpu 2 -G 1", "mutually exclusive"),
        ("--ntasks-per-gpu 1 --ntasks-per-node 1", "mutually exclusive"),
        ("--ntasks-per-gpu 1", "needs a number of GPUs"),
        ("-N 2 -n 5 --ntasks-per-node 2", "need 3 nodes"),
        ("-N 2 -G 1", "only 1 GPUs"),
        ("-N 2 -G 6 --gpus-per-node 2", "only one of the two"),
        ("-N 999999999", "at most 10000 nodes"),
        ("--mem-per-gpu 1G", "for a job with GPUs"),
        ("-t 1h -t 5", "Invalid --time"),
    ],
)
def test_options_that_cannot_hold_are_refused(line, message):
    with pytest.raises(UsageError, match=message):
        count(request(line), ROOMS)


def test_every_named_node_is_required():
    assert count(request(""), ROOMS, named_nodes=2).nodes == 2
    with pytest.raises(UsageError, match="invalid number of nodes"):
        count(request("-N 1"), ROOMS, named_nodes=2)


def test_flags_win_over_variables():
    asked = request(
        "-t 5 --mem-per-cpu 1G --requeue",
        SBATCH_TIMELIMIT="9",
        SBATCH_MEM_PER_NODE="2G",
        SBATCH_NO_REQUEUE="1",
        SBATCH_GRES="gpu:2",
    )
    assert (asked.time, asked.mem, asked.mem_per_cpu, asked.gpus_per_node) == (300, None, GIB, 2)
    assert not asked.has("no-requeue")


def node(name, label):
    amount = Amount(1, 0, 0)
    amounts = {"capacity": amount, "held": amount, "held_by_others": amount}
    return NodeStatus(
        name=name, state="up", draining=False, label=label, pid=1, address="127.0.0.1", **amounts
    )


SITE = Site(
    SiteInfo(
        queues=[LeafQueue(path="default"), LeafQueue(path="lab.vision")],
        default_queue="default",
        nodes=[node("n1", ""), node("n2", "a100"), node("n3", "v100")],
        destinations={"gpu": Destination("lab.vision", "a100"), "batch": Destination()},
    )
)


@pytest.mark.parametrize(
    ("line", "partition", "queue", "label", "notices"),
    [
        ("--qos= --constraint=", "default", None, None, 0),
        ("-p gpu --gres gpu:A100:1 -A vision", "gpu", "lab.vision", "a100", 0),
        ("-p batch", "batch", None, None, 0),
        ("-p vision", "vision", "lab.vision", None, 0),
        ("-p v100 -A vision", "v100", "lab.vision", "v100", 0),
        ("-p gone,gpu", "gpu", "lab.vision", "a100", 1),
        ("-p gone -A gone -q gone -C gone -G gone:1 -x gone", "default", None, None, 6),
        ("-p gpu -C v100 -A default", "gpu", "lab.vision", "a100", 2),
        ("-C h100|v100", "default", None, "v100", 1),
        ("-w n3", "default", None, "v100", 0),
    ],
)
def test_the_sites_names_are_mapped_or_noticed(line, partition, queue, label, notices):
    placed = SITE.place(request(line))
    assert (*placed[:3], len(placed.notices)) == (partition, queue, label, notices)
