"""The kernels of Qwen3-Omni's code predictor and code2wav."""
