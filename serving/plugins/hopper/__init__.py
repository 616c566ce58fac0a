"""NVFP4 experts with BF16 activations on Hopper, which has no FP4 unit."""
