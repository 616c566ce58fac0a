"""vLLM entry points. They are copied into each engine, so they import nothing else of this package."""
