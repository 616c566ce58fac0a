"""Loads tensors from safetensors headers, and audits what vLLM does with them."""
