"""NVFP4 kernels for Hopper, which has no FP4 unit: weights are unpacked to BF16 for its tensor cores."""

CAPABILITY = 90
