"""Splits a model's output into reasoning, text and tool calls. `reply` and its imports need no engine."""
