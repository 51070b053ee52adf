"""The guide for moving from Slurm says what the code does."""

import re

from support.manual import ROOT

from shoal.compat.slurm import COMMANDS
from shoal.compat.slurm.submit import directives
from shoal.compat.slurm.submit.options import OPTIONS, Treatment
from shoal.config import load_config
from shoal.records.destinations import Destination

GUIDE = (ROOT / "docs/slurm.md").read_text()
STATUSES = {
    Treatment.HONOURED: "works",
    Treatment.MAPPED: "mapped",
    Treatment.IGNORED: "notice",
    Treatment.SILENT: "ignored",
    Treatment.REFUSED: "refused",
}


def listed(pattern):
    """Return each name in the first column of the table that matches, with its row's status."""
    section = GUIDE.partition("## What works\n")[2].partition("\n## ")[0]
    rows = re.findall(r"(?m)^\| (.+?) \| (\w+) \|", section)
    return {(name, status) for names, status in rows for name in re.findall(pattern, names)}


def test_the_table_has_every_option_with_what_becomes_of_it():
    assert listed(r"`--([\w-]+)`") == {
        (each.flag.name, STATUSES[each.treatment]) for each in OPTIONS
    }


def test_the_table_calls_no_command_absent_that_is_installed():
    absent = {name for name, status in listed(r"`(s\w+)`") if status == "absent"}
    assert "sacctmgr" in absent
    assert not absent & set(COMMANDS)


def test_its_config_maps_the_partitions(tmp_path):
    (path := tmp_path / "lab.toml").write_text(re.search(r"(?s)```toml\n(.*?)```", GUIDE)[1])
    assert load_config(path).destinations == {
        "gpu": Destination("research", "a100"),
        "debug": Destination("teaching"),
    }


def test_its_added_lines_are_read():
    lines = re.findall(r"(?m)^\| `(#SHOAL .+?)` \|", GUIDE)
    assert [sorted(directives.options_of(f"#!/bin/sh\n{line}\n".encode())) for line in lines] == [
        ["grace", "on_time_limit"],
        ["workers"],
    ]
