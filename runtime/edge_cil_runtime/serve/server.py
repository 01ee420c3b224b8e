"""The web server, on a thread beside the pipelines."""

import os
import re
import secrets
import socket
from threading import Thread
from urllib.parse import quote

import uvicorn

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.pipeline.pipeline import Pipeline
from edge_cil_runtime.serve.api import create_app
from edge_cil_runtime.serve.guard import Guard, is_loopback
from edge_cil_runtime.serve.service import Service

SHUTDOWN_WAIT = 2  # seconds for requests under way
SHORTEST_TOKEN = 8
SEND_BUFFER_BYTES = 2**16


class WebServer:
    """Serves from its creation until `close`. Create it before the pipelines start."""

    def __init__(self, address: str, model: Model, *pipelines: Pipeline, token: str | None = None) -> None:
        """`address` is [HOST:]PORT, and port 0 is any free one. Beyond loopback, a token is made if none is given."""
        if token is not None and not re.fullmatch(f"[!-~]{{{SHORTEST_TOKEN},}}", token):
            raise EdgeCilError(f"the token must be {SHORTEST_TOKEN} or more ASCII characters, with no spaces")
        listener = _listen(address)
        host, port = listener.getsockname()[:2]
        made = None if token or is_loopback(host) else secrets.token_urlsafe(18)
        self.token = token or made
        host = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        self.url = f"http://{host}:{port}/"
        self.link = self.url + (f"#token={quote(made)}" if made else "")  # a token that was given stays out of logs
        self._service = Service(model, pipelines)
        config = uvicorn.Config(
            Guard(create_app(self._service, lambda: self._server.should_exit), self.token),
            log_config=None,
            log_level="error",
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_graceful_shutdown=SHUTDOWN_WAIT,
        )
        self._server: uvicorn.Server = uvicorn.Server(config)
        self._thread = Thread(target=self._server.run, args=([listener],), name="web", daemon=True)
        self._thread.start()

    def close(self) -> None:
        config = self._server.config
        config.log_level = "critical"  # it would print a traceback for each request that it has to cut off
        config.configure_logging()
        self._server.should_exit = True
        self._thread.join()


def _listen(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    if not (port.isdecimal() and int(port) < 2**16):
        raise EdgeCilError(f"{address!r} is not [HOST:]PORT, such as 8080 or 0.0.0.0:8080")
    host = host.strip("[]") or "127.0.0.1"
    try:
        listener = socket.create_server((host, int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # the latter for a name that cannot be encoded
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "no such host"
        raise EdgeCilError(f"cannot listen on {host}:{port}: {cause}") from error
    # Connections inherit this. Without it, each response's body waits for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A page on a slow network then skips pictures, and the kernel does not queue megabytes of old ones.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
    return listener
