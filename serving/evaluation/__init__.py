"""Judges a deployment by what it answers: `patchbay reference`, `eval`, `report` and `status`."""
