"""Moves a pin: what another vLLM release would do to each patch, and the move itself."""
