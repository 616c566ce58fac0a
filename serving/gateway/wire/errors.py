"""Errors of upstream requests. Each class says whether the engine may have seen the request."""


class UpstreamError(Exception):
    """A request to an engine failed."""


class UnreachableError(UpstreamError):
    """No connection was made, so the engine never saw the request."""


class ConnectRefusedError(UnreachableError):
    """The connection was refused, so nothing listens on the port."""


class OutOfDescriptorsError(UnreachableError):
    """The gateway has run out of file descriptors. The engine may be healthy."""


class StaleConnectionError(UpstreamError):
    """A reused connection closed at once with no response. The engine closed it as idle, or crashed."""


class ReadTimeoutError(UpstreamError):
    """The engine sent nothing within the timeout, or was found to be hung."""
