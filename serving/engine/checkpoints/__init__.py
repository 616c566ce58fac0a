"""Checkpoints on the hub: pinning a commit, choosing the files and downloading them."""
