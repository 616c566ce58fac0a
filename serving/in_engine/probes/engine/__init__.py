"""Probes of the engine itself: kernel selection, startup, scheduling and shutdown."""
