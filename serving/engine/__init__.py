"""Installs the pinned environment, applies the patches, and starts and stops vLLM."""
