"""Probes of how quantization scales are sharded, combined and reordered."""
