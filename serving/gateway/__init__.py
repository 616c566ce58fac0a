"""The OpenAI-compatible front: admit, route, relay."""
