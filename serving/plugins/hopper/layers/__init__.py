"""Building blocks of fused decoder layers. Each wraps a vLLM module and uses its weights.

A constructor raises `UnsupportedLayerError` if it cannot reproduce the module. Each block lists its `kernels`,
which are loaded before the first batch. Under tensor parallelism a block returns its rank's partial sum, and the
decoder layer does the all-reduce.
"""
