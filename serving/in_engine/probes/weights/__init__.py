"""Probes of how quantized weights are allocated, padded and loaded."""
