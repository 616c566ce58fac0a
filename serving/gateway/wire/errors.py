"""The ways in which an exchange with an engine fails. Each says how much of the request the engine may have seen."""


class UpstreamError(Exception):
    """The exchange with an engine failed."""


class UnreachableError(UpstreamError):
    """No connection was made, so the engine never saw the request."""


class ConnectRefusedError(UnreachableError):
    """Nothing listens there."""


class OutOfDescriptorsError(UnreachableError):
    """The gateway has no descriptor left, which says nothing of the engine."""


class StaleConnectionError(UpstreamError):
    """A reused connection closed at once, without a byte. The engine may have been closing it, or may have died."""


class ReadTimeoutError(UpstreamError):
    """The engine went silent."""
