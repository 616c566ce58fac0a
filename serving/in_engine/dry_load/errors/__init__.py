"""Decides whether an exception is a fault of the deployment or a limit of the fake GPU."""
