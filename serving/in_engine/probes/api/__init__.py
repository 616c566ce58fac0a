"""Probes of request handling: validation, tool calls, media, caches and speech."""
