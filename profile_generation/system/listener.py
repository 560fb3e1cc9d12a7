"""The processes behind an address, where it is this machine's."""

from __future__ import annotations

import contextlib
import ipaddress
import socket

import psutil

from profile_generation.system.tree import Tree

#: Programs that only pass a port on, so that their threads say nothing about the server's.
_FORWARDERS = (
    *("ssh", "kubectl", "socat", "docker", "rootless", "slirp", "pasta", "systemd"),
    *("nginx", "haproxy", "envoy", "caddy", "traefik", "litellm"),
)


def server_tree(host: str, port: int) -> Tree | None:
    """The processes that listen there, whose children are members too. None if they cannot be found."""
    with contextlib.suppress(psutil.Error, OSError):
        addresses = _own_addresses(host)
        listeners = [
            psutil.Process(each.pid)
            for each in (psutil.net_connections("tcp") if addresses else ())
            if each.status == psutil.CONN_LISTEN and each.pid and each.laddr
            if each.laddr.port == port and each.laddr.ip in (*addresses, "0.0.0.0", "::")
        ]
        if listeners and not any(each.name().startswith(_FORWARDERS) for each in listeners):
            # Workers share their parent's socket, and psutil names just one of them.
            first = listeners[0]
            while (parent := first.parent()) and _listens(parent, port):
                listeners.append(first := parent)
            return Tree(root_pid=first.pid, seen={each.pid: each.create_time() for each in listeners})
    return None


def _listens(process: psutil.Process, port: int) -> bool:
    try:
        return any(each.laddr[1:] == (port,) for each in process.net_connections("tcp"))
    except psutil.Error:
        return False


def _own_addresses(host: str) -> set[str]:
    """The addresses of this machine that `host` stands for. No name is looked up, since that can hang."""
    own = {each.address for addresses in psutil.net_if_addrs().values() for each in addresses}
    if host.lower() in ("localhost", socket.gethostname().lower()):
        return own
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host)
        if address.is_loopback or address.is_unspecified or str(address) in own:
            return {str(address)}
    return set()
