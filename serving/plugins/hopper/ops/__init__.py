"""Launch the kernels: tensors in, tensors out. Imports no vLLM.

Tensors are contiguous and on the current GPU, unless an op says otherwise.
"""
