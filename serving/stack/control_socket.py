"""The supervisor's end of its socket to the gateway."""

import socket

import msgspec

from serving.messages.supervision import GatewayStatus, SupervisorCommand

RESPONSE_TIMEOUT_SECONDS = 1


class ControlSocket:
    def __init__(self) -> None:
        self._socket, self.child_end = socket.socketpair()
        self._socket.settimeout(RESPONSE_TIMEOUT_SECONDS)
        self._in_flight: SupervisorCommand | None = None
        self._received = b""
        self.timeouts = 0
        """Consecutive timeouts. Counted and not timed, so a suspended host is not mistaken for a hung gateway."""

    def exchange(self, command: SupervisorCommand) -> GatewayStatus:
        """Send a command and return the gateway's status after applying it.

        The status is empty on a timeout or an error, and when the response is to an earlier command.
        """
        try:
            if self._in_flight is None:
                self._socket.sendall(msgspec.json.encode(command) + b"\n")
                self._in_flight = command
            while not self._received.endswith(b"\n"):
                if not (more := self._socket.recv(2**16)):
                    return GatewayStatus()
                self._received += more
        except OSError as error:
            self.timeouts += isinstance(error, TimeoutError)
            return GatewayStatus()
        line, acknowledged, self._received, self._in_flight = self._received, self._in_flight, b"", None
        self.timeouts = 0
        return msgspec.json.decode(line, type=GatewayStatus) if acknowledged is command else GatewayStatus()

    def close(self) -> None:
        self._socket.close()
        self.child_end.close()
