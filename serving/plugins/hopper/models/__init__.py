"""Fused decoder layers, one file per model family. Kernels overlap through programmatic dependent launch (PDL)."""
