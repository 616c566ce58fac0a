"""Patchbay: a vLLM distribution for quantized mixture-of-experts models."""

from serving import moved

moved.install()
