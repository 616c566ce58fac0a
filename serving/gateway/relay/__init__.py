"""The way of a request or a WebSocket through the gateway."""
