"""Fake GPUs, for building vLLM's real layers on a host without one.

The modules here keep real tensors on the CPU, for probes and tests. `meta` keeps only shapes, for the dry load.
"""
