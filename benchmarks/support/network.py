"""A simulated network with a set latency and bandwidth, between hosts in network namespaces.

Each host has a TUN device, and this process is the switch between them. That needs no netem, which
some kernels lack.
"""

import fcntl
import heapq
import os
import select
import struct
import subprocess
import time
from collections.abc import Sequence

_TUNSETIFF = 0x400454CA
_TUN_WITHOUT_PREFIX = 0x0001 | 0x1000
_MTU = 32_000  # large, or a switch written in Python would be slower than the simulated links


def address(host: int) -> str:
    return f"10.98.0.{host + 1}"


def add_namespace() -> int:
    """Make a network namespace, and return the id of the process that holds it."""
    holding = ["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"]
    holder = subprocess.Popen(holding, stdout=subprocess.PIPE)
    holder.stdout.readline()
    return holder.pid


class SimulatedNetwork:
    """A set of hosts, each a network namespace, and the switch that joins them."""

    def __init__(self, hosts: int, delay: float, bytes_per_second: float) -> None:
        self._delay, self._speed = delay, bytes_per_second
        self.command_prefixes: list[list[str]] = []  # each runs a command on one host
        self._devices = [self._add_host(host) for host in range(hosts)]

    def forward_packets(self, processes: Sequence[subprocess.Popen]) -> None:
        """Forward packets between the hosts until all `processes` end, or one fails.

        Links are full duplex: a host can send and receive at full speed at once.
        """
        sending, receiving = [0.0] * len(self._devices), [0.0] * len(self._devices)
        in_flight: list[tuple[float, int, bytes]] = []
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            wait = max(0, in_flight[0][0] - time.perf_counter()) if in_flight else 0.1
            for device in select.select(self._devices, [], [], wait)[0]:
                packet, source = os.read(device, _MTU), self._devices.index(device)
                if packet[0] >> 4 == 4 and 0 <= (target := packet[19] - 1) < len(self._devices):
                    length = len(packet) / self._speed
                    start = max(time.perf_counter(), sending[source])
                    sending[source] = start + length
                    receiving[target] = max(start + self._delay, receiving[target]) + length
                    heapq.heappush(in_flight, (receiving[target], target, packet))
            while in_flight and in_flight[0][0] <= time.perf_counter():
                _, target, packet = heapq.heappop(in_flight)
                os.write(self._devices[target], packet)

    def _add_host(self, host: int) -> int:
        device, name = os.open("/dev/net/tun", os.O_RDWR), f"wire{host}"
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TUN_WITHOUT_PREFIX))
        holder = add_namespace()
        prefix = f"nsenter --target {holder} --net"
        self.command_prefixes.append(prefix.split())
        for line in [
            f"ip link set {name} netns {holder}",
            f"{prefix} ip address add {address(host)}/24 dev {name}",
            f"{prefix} ip link set {name} mtu {_MTU} txqueuelen 10000 up",
            f"{prefix} ip link set lo up",
        ]:
            subprocess.run(line.split(), check=True)
        return device
