"""The HTTP transport: client and upstream connections, server-sent events and timeouts."""
