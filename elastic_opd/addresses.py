"""Addresses travel as HOST:PORT text, with a numeric host, so that no name needs to resolve later."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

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


class Acceptor:
    """Listens on a free port, and hands each connection to `serve`, which must not block."""

    def __init__(self, host: str, serve: Callable[[socket.socket], object]) -> None:
        self._listener, self.address = listen(host)
        self._closed = False
        threading.Thread(target=self._accept, args=(serve,), name="elastic-opd-accept", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self, serve: Callable[[socket.socket], object]) -> None:
        while not self._closed:
            try:
                serve(self._listener.accept()[0])
            except OSError:
                time.sleep(0.05)  # Such as for want of descriptors, which passes.
