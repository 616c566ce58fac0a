"""Makes a recipe for a checkpoint that has none."""
