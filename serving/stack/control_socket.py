"""The supervisor's end of its socket to the gateway."""

import socket

import msgspec

from serving.messages.supervision import GatewayStatus, SupervisorCommand

REPLY_SECONDS = 1


class ControlSocket:
    def __init__(self) -> None:
        self._ours, self.theirs = socket.socketpair()
        self._ours.settimeout(REPLY_SECONDS)
        self._unanswered: SupervisorCommand | None = None
        self._received = b""
        self.timeouts = 0
        """Since the last answer. They are counted, not timed, so a suspended host is not taken for a hung gateway."""

    def exchange(self, command: SupervisorCommand) -> GatewayStatus:
        """What the gateway sees once it has obeyed. Empty while it is slow to say."""
        try:
            if self._unanswered is None:
                self._ours.sendall(msgspec.json.encode(command) + b"\n")
                self._unanswered = command
            while not self._received.endswith(b"\n"):
                if not (more := self._ours.recv(2**16)):
                    return GatewayStatus()
                self._received += more
        except OSError as error:
            self.timeouts += isinstance(error, TimeoutError)
            return GatewayStatus()
        line, answered, self._received, self._unanswered = self._received, self._unanswered, b"", None
        self.timeouts = 0
        return msgspec.json.decode(line, type=GatewayStatus) if answered is command else GatewayStatus()

    def close(self) -> None:
        self._ours.close()
        self.theirs.close()
