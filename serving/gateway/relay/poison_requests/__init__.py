"""Finds the request that crashes engines, and keeps it from crashing more of them."""
