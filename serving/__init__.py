"""Patchbay: a vLLM distribution for quantized mixture-of-experts models."""
