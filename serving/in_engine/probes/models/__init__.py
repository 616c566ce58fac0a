"""Probes of bugs in one model family or in its draft model."""
