"""Runs the gateway on uvicorn."""

import contextlib
import ctypes
import functools
import gc
import os
import resource
import signal
import socket
from pathlib import Path

import uvicorn

from serving.errors import PatchbayError
from serving.gateway.api.json_body import MIB
from serving.gateway.app import Gateway
from serving.gateway.config.reloading import LiveConfig
from serving.gateway.logs import log, writing_logs
from serving.gateway.wire.client_connection import KEEP_ALIVE_SECONDS, GatewayHttpProtocol
from serving.gateway.wire.websocket_protocol import GatewayWebSocketProtocol

_BACKLOG = 4096
_TICKS_BETWEEN_TRIMS = 20  # uvicorn ticks ten times a second
_OBJECTS_BETWEEN_COLLECTIONS = 10_000
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, settings: LiveConfig) -> None:
        super().__init__(config)
        self._settings = settings

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        log("listening", host=self.config.host, port=self.config.port, keys=len(self._settings.keys))
        # Objects created at startup are permanent, so the garbage collector can skip them.
        gc.freeze()
        # Requests create few reference cycles, and at the default threshold a burst triggers many useless collections.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)

    async def on_tick(self, counter: int) -> bool:
        # Otherwise glibc never returns the memory from a burst of large bodies.
        if _malloc_trim and counter % _TICKS_BETWEEN_TRIMS == 0:
            _malloc_trim(0)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        drain = self._settings.config.timeouts.drain
        log("draining", requests=len(self.server_state.tasks), seconds=drain)
        self.config.timeout_graceful_shutdown = drain  # type: ignore[assignment]
        await super().shutdown(sockets)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::")
    except (OSError, ValueError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise PatchbayError(f"Cannot listen on {host}:{port}: {cause}. Choose another --host or --port.") from None


def _raise_file_limit() -> None:
    """Raise the soft descriptor limit, usually 1,024, to the hard limit. Each stream uses two descriptors."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def run(config_path: Path, host: str, port: int) -> None:
    """Serve until SIGTERM or SIGINT, then drain."""
    settings = LiveConfig(config_path, host, os.environ)
    _raise_file_limit()
    gateway = Gateway(settings, host)
    protocol = functools.partial(
        GatewayHttpProtocol,
        timeouts=lambda: settings.config.timeouts,
        unauthenticated=gateway.unauthenticated,
        is_authenticated=gateway.is_authenticated,
    )
    config = uvicorn.Config(
        gateway,
        host=host,
        port=port,
        interface="asgi3",
        loop="uvloop",
        http=protocol,  # type: ignore[arg-type]
        ws=GatewayWebSocketProtocol,
        ws_max_size=int(settings.config.limits.body_mib * MIB),
        ws_per_message_deflate=False,
        lifespan="on",
        backlog=_BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        proxy_headers=False,
        server_header=False,
        access_log=False,
        log_config=None,
        log_level="warning",
    )
    server = _Server(config, settings)
    # Once it has drained, uvicorn raises the signal again for the previous handler. A clean drain should exit 0.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    with _listen(host, port) as listener, writing_logs():
        server.run([listener])
