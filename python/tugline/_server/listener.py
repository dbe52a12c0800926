"""The listening socket, and the thread that runs the event loop."""

import socket
import threading
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from tugline._base.errors import ConfigError, Error
from tugline._server.access import Access

_BACKLOG = 2048
# This outlasts the idle time of usual clients and proxies, which would race with our close.
_KEEP_ALIVE_S = 75


def listen(host: str, port: int, access: Access) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"--host {host!r} is no address of this host: {error}") from None
    # A name that has both kinds of address gets its IPv4 one.
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    access.check_address(str(address[0]))
    try:
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        raise Error(f"cannot listen on {host}:{port}: {error.strerror}") from None


def url_of(listening: socket.socket) -> str:
    host, port = listening.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Listener(threading.Thread):
    """Serves `app` until it has drained, and then calls `on_end`."""

    def __init__(
        self, app: ASGIApp, listening: socket.socket, drain_s: float, on_end: Callable[[], None]
    ) -> None:
        super().__init__(name="listener", daemon=True)
        config = uvicorn.Config(
            app,
            loop="uvloop",
            # Unlike httptools, h11 limits the size of a request's headers.
            http="h11",
            ws="none",
            lifespan="off",
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=drain_s,  # type: ignore[arg-type]
        )
        self._server, self._socket, self._on_end = uvicorn.Server(config), listening, on_end
        self.has_ended = False

    def run(self) -> None:
        try:
            self._server.run([self._socket])
        finally:
            self.has_ended = True
            self._on_end()

    @property
    def is_draining(self) -> bool:
        return self._server.should_exit

    def drain(self, *, waits: bool = True) -> None:
        """Closes the port, and lets the open requests finish. A signal handler may call it."""
        self._server.should_exit = True
        self._server.force_exit |= not waits
