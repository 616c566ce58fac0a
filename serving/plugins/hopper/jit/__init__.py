"""Compiles the kernels in cuda/ with NVRTC, caches them and launches them. Imports no vLLM."""
