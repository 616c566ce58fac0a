"""Typed GPUs and recipes, and the launch plan that they resolve to."""
