"""The [slurm] table of a config."""

import pytest

from shoal.records.destinations import Destination

QUEUES = "[queues.lab]\ncapacity = 100\n[queues.lab.vision]\ncapacity = 100\n[slurm]\n"


def test_a_partition_names_a_queue_a_label_or_neither(load):
    config = load(QUEUES + 'partitions = { GPU = { queue = "vision", label = "a100" }, b = {} }')
    assert config.destinations == {"GPU": Destination("lab.vision", "a100"), "b": Destination()}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('partitions.a = { queue = "lab" }', "a.queue: 'lab' does not name one leaf queue"),
        ('partitions.a = "vision"', "Write it as { queue ="),
        ('partitions."a,b" = {}', "name a partition with"),
        ('partitions.a = { lable = "x" }', "Did you mean label?"),
    ],
)
def test_a_wrong_partition_is_refused(refusal, line, message):
    assert message in refusal(QUEUES + line)
