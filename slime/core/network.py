"""Addresses in IPv4 and IPv6 alike, and the interface that has one."""

import os
import socket
from pathlib import Path

import psutil

_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def address_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def url_host(host: str) -> str:
    """Return the host as a URL writes it: an IPv6 address in brackets."""
    return f"[{host.strip('[]')}]" if ":" in host else host


def http_url(host: str, port: int | None) -> str:
    return f"http://{url_host(host)}:{port}"


def listening_socket(host: str, port: int = 0) -> socket.socket:
    return socket.create_server((host, port), family=address_family(host))


def interface_variables(host: str) -> dict[str, str]:
    """Return the variables that have gloo and NCCL use the interface of `host`, unless the user has set them."""
    interface = _interface_of(host)
    return {name: os.environ.get(name, interface) for name in _INTERFACE_VARIABLES} if interface else {}


def ucx_devices(host: str, rdma_devices: Path = Path("/sys/class/infiniband")) -> str:
    """Return a value for UCX_NET_DEVICES: the interface of `host`, and all RDMA ports.

    Left to itself, UCX also offers peers the interfaces that lead nowhere, such as Docker's bridge.
    """
    if not (interface := _interface_of(host)):
        return "all"
    ports = (f"{port.parents[1].name}:{port.name}" for port in sorted(rdma_devices.glob("*/ports/*")))
    return ",".join([interface, *ports])


def _interface_of(host: str) -> str | None:
    owners = (name for name, items in psutil.net_if_addrs().items() if any(item.address == host for item in items))
    return next(owners, None)
