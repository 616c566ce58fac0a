"""`patchbay verify`: runs the probes and the sweep on an installation."""
