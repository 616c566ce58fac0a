"""Thin commands over the other packages."""
