"""Estimates how GPU memory divides into weights, reserve and KV cache."""
