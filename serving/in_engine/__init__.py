"""Code that an engine's interpreter runs. It needs nothing but vLLM's own dependencies, and answers in JSON."""
