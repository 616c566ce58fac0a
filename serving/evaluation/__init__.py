"""Checks a deployment's outputs: `patchbay reference`, `eval` and `report`."""
