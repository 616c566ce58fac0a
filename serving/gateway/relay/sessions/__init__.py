"""WebSocket sessions: their relay, their client secrets and their timing."""
