"""Finds the root causes of a dry load's problems, and the advice for each."""
