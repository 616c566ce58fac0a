"""NVFP4 kernels for Hopper, which has no FP4 tensor cores: weights are dequantized to BF16 or FP8 in registers."""
