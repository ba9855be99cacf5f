"""Agents ask each other "who are you?" over TCP. That tells a dead node from a silent one."""

import json
import socket
import threading
from contextlib import suppress
from typing import Any

from elastic_opd import addresses
from elastic_opd.rendezvous.records import Node
from elastic_opd.rendezvous.rules import Answer

_LONGEST_LINE = 4096


def probe(node: Node, timeout: float, *, call_back: Node | None = None) -> Answer | None:
    """What is at a node's address; None for silence.

    With `call_back`, the node counts as alive only if it can reach that node in turn.
    """
    request = {"id": call_back.id, "address": call_back.address} if call_back else {}
    try:
        reply = _ask(node.address, request, timeout)
    except ConnectionRefusedError:
        return "died"
    except (OSError, ValueError):
        return None
    if reply.get("id") != node.id:
        return "restarted" if reply.get("name") == node.name else "died"
    return "alive" if reply.get("reached", True) else None


def _ask(address: str, request: dict[str, str], timeout: float) -> dict[str, Any]:
    with socket.create_connection(addresses.split(address), timeout) as connection:
        _write(connection, request)
        return _read(connection)


def _write(connection: socket.socket, message: dict[str, Any]) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


def _read(connection: socket.socket) -> dict[str, Any]:
    with connection.makefile("rb") as lines:
        message = json.loads(lines.readline(_LONGEST_LINE))
    if not isinstance(message, dict):
        raise ValueError("not an agent")
    return message


class Responder:
    """Answers probes with the id of this agent's present node."""

    def __init__(self, host: str, name: str, timeout: float) -> None:
        self.node_id: str | None = None
        self._name = name
        self._timeout = timeout
        self._acceptor = addresses.Acceptor(host, self._answer_in_thread)
        self.address = self._acceptor.address

    def close(self) -> None:
        self._acceptor.close()

    def _answer_in_thread(self, connection: socket.socket) -> None:
        threading.Thread(target=self._answer, args=(connection,), daemon=True).start()

    def _answer(self, connection: socket.socket) -> None:
        with connection, suppress(OSError, ValueError):
            connection.settimeout(self._timeout)
            request = _read(connection)
            reply: dict[str, Any] = {"id": self.node_id, "name": self._name}
            if "address" in request:
                reply["reached"] = False
                with suppress(OSError, ValueError):
                    caller = _ask(str(request["address"]), {}, self._timeout)
                    reply["reached"] = caller.get("id") == request.get("id")
            _write(connection, reply)
