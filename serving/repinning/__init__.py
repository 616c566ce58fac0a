"""Moves a pin to another vLLM release, and predicts what that does to each patch."""
