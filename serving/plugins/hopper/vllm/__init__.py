"""The entry points that vLLM loads, and what differs between its pinned releases."""
