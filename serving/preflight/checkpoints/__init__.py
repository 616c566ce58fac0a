"""Reads a checkpoint's config files and safetensors headers, from a folder or from the hub."""
