"""Qwen3-Omni's code predictor and code2wav, on the weights of vllm-omni's modules."""
