"""Runs the full-disk tests in a private namespace, where they can mount file systems."""

from pathlib import Path

from support.confined import run_inside


def test_full_disks():
    run_inside(Path(__file__).with_name("inside_full_disk.py"))
