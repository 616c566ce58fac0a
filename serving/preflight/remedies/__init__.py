"""Searches for a fix by repeating the dry load with other flags, edited checkpoint files or patches."""
