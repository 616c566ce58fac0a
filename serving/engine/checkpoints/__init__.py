"""Gets a checkpoint from the hub: which commit, which files, and their download."""
