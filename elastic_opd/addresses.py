"""Addresses travel as HOST:PORT text, with a numeric host, so that no name needs to resolve later."""

import socket

LOOPBACK = "127.0.0.1"


def split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host, int(port)


def family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def listen(host: str) -> tuple[socket.socket, str]:
    """A listener on a free port of this one interface, and its address."""
    listener = socket.create_server((host, 0), family=family(host), backlog=1024)
    return listener, f"{host}:{listener.getsockname()[1]}"
