"""Checks for failures that appear only after the weights have loaded."""
