"""The dry load: vLLM's own start-up, as far as sizing the KV cache, on tensors that have no data."""
