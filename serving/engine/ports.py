"""Port reservations for servers that have not started yet."""

import contextlib
import socket
from collections.abc import Iterator

from serving.errors import UsageError

LOOPBACK = "127.0.0.1"


@contextlib.contextmanager
def reserved_port(host: str = LOOPBACK, port: int = 0) -> Iterator[int]:
    """Bind a port without listening. The kernel assigns it to no one else, but a server can still bind it."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind((host, port))
        except OSError as error:
            raise UsageError(
                f"Cannot listen on {host}:{port}: {error.strerror}. Choose another port with --port (make: PORT=)."
            ) from None
        yield holder.getsockname()[1]


@contextlib.contextmanager
def claimed_port(host: str, port: int) -> Iterator[int]:
    """Like `reserved_port`, but exclusive. Plain reservations of one port do not conflict until a server listens."""
    with reserved_port(host, port), socket.socket(socket.AF_UNIX) as claim:
        try:
            # Like a port, an abstract socket is per network namespace, needs no disk and ends with its process.
            claim.bind(f"\0patchbay-up-{port}")
        except OSError:
            raise UsageError(
                f"Another `patchbay up` is using port {port}. Choose another port with --port (make: PORT=)."
            ) from None
        yield port
