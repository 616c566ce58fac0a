"""Generates a recipe for a checkpoint that has none, and downloads checkpoints ahead of a start."""
