"""The dry load: runs vLLM's startup through KV cache sizing, on meta tensors that have no data."""
