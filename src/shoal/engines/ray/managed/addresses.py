"""This machine's IP addresses, and the choice of the one that other machines are given."""

import ipaddress
import socket
from contextlib import suppress
from pathlib import Path

import psutil

from shoal.errors import InvalidArgument

LOOPBACK = "127.0.0.1"


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def own_addresses() -> list[str]:
    """Return the addresses of the interfaces that are up: the default route's and IPv4 first."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    default = _default_interfaces()
    found = [
        (entry.family != socket.AF_INET, name not in default, entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name.partition(":")[0] in up
        and entry.family in (socket.AF_INET, socket.AF_INET6)
        and "%" not in entry.address  # link-local
    ]
    return [address for *_, address in sorted(found, key=lambda each: each[:2])]


def network_address() -> str:
    """Return the address by which other machines most likely reach this one."""
    for address in own_addresses():
        if not is_loopback(address):
            return address
    return LOOPBACK


def address_towards(host: str, port: int) -> str:
    """Return the address from which this machine reaches another. Nothing is sent."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))
        return str(probe.getsockname()[0])


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def check_addresses(addresses: list[str]) -> None:
    try:
        for address in addresses:
            ipaddress.ip_address(address)
    except ValueError as error:
        raise InvalidArgument(str(error)[:200]) from None


def _default_interfaces() -> set[str]:
    with suppress(OSError):
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
        return {route[0] for route in routes if route[1] == "00000000"}
    return set()
