"""Whole decoder layers in few launches, each of which starts before the last has ended."""
