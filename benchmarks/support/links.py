"""Hosts that are network namespaces, on a bridge whose links the kernel holds to a set speed.

Unlike the switch of `network.py` it costs almost no CPU time, but it cannot add a delay.
"""

import subprocess

from benchmarks.support import loopback
from benchmarks.support.network import add_namespace, address

DEVICE = "eth0"  # in each host
_BRIDGE = "10.98.0.254"
_ROUTE_LOOPBACK = "echo 1 > /proc/sys/net/ipv4/conf/all/route_localnet"


def make_hosts(count: int, mbits: float) -> list[int]:
    """Make hosts with full-duplex links, and return the id of a process in each.

    In each, 127.0.0.1 leads to the caller's own namespace, where a controller may listen.
    """
    loopback.require_confinement()
    shape = f"root tbf rate {mbits}mbit burst 128kb latency 50ms"
    holders = [add_namespace() for _ in range(count)]
    lines = [
        "ip link add name switch up type bridge",
        f"ip address add {_BRIDGE}/24 dev switch",
        _ROUTE_LOOPBACK,
    ]
    for host, holder in enumerate(holders):
        inside = f"nsenter --target {holder} --net"
        lines += [
            f"ip link add name port{host} type veth peer name {DEVICE} netns {holder}",
            f"ip link set port{host} master switch up",
            f"tc qdisc add dev port{host} {shape}",
            f"{inside} ip address add {address(host)}/24 dev {DEVICE}",
            f"{inside} tc qdisc add dev {DEVICE} {shape}",
            f"{inside} ip link set {DEVICE} up",
            f"{inside} ip link set lo up",
            f"{inside} ip address flush dev lo",
            f"{inside} sh -c '{_ROUTE_LOOPBACK}'",
            f"{inside} ip route add 127.0.0.1 via {_BRIDGE}",
        ]
    for line in lines:
        if subprocess.call(line, shell=True):
            raise SystemExit(f"`{line}` failed. This needs a kernel with veth, bridge and tbf.")
    return holders
