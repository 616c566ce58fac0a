"""Code that runs under an engine's interpreter. It needs only vLLM's dependencies, and returns results as JSON."""
