"""Simulated hosts: network namespaces on a bridge, inside a test's own confined namespace."""

import subprocess
from pathlib import Path

from support.cli import wait_until

HEAD = "10.99.0.1"


def sh(line):
    subprocess.run(line, shell=True, check=True)


def add_bridge():
    """Make this namespace the first host, on a bridge with no route out."""
    sh("ip link add bridge0 type bridge && ip link set bridge0 up")
    sh(f"ip address add {HEAD}/24 dev bridge0")


def add_host(number, own_directory):
    """Create a host on the bridge, and return the prefix that runs a command on it.

    There, `own_directory` starts empty. The host is destroyed with the test's own namespace.
    """
    holder = subprocess.Popen(["unshare", "--net", "--mount", "sleep", "infinity"]).pid
    wait_until(lambda: Path(f"/proc/{holder}/comm").read_text() == "sleep\n")
    there = f"nsenter --target {holder} --net --mount --wd"
    sh(f"{there} mount -t tmpfs tmpfs {own_directory}")
    sh(f"ip link add cable{number} type veth peer name eth0 netns {holder}")
    sh(f"ip link set cable{number} master bridge0 up")
    sh(f"{there} ip address add 10.99.0.{number}/24 dev eth0")
    sh(f"{there} ip link set eth0 up && {there} ip link set lo up")
    return there.split()
