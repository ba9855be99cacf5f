"""GET /healthz, for a scheduler's liveness probe."""

import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any

from elastic_opd import addresses


def serve_health(is_alive: Callable[[], bool], port: int, host: str) -> Callable[[], None]:
    """Returns the function that stops the server."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status = HTTPStatus.OK if is_alive() else HTTPStatus.SERVICE_UNAVAILABLE
            self.send_response(status if self.path == "/healthz" else HTTPStatus.NOT_FOUND)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, format: str, *args: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        address_family = addresses.family(host)

        def server_bind(self) -> None:
            # HTTPServer's own looks up this machine's name, which can take long to fail.
            TCPServer.server_bind(self)

    server = Server((host, port), Handler)
    threading.Thread(target=server.serve_forever, args=(0.1,), name="elastic-opd-health", daemon=True).start()

    def stop() -> None:
        server.shutdown()
        server.server_close()

    return stop
