"""Judges a deployment by what it answers: `patchbay report` and `patchbay status`."""
