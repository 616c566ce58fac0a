"""Builds and stores the Python environments that engines run in."""
