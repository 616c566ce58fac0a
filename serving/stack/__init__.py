"""`patchbay up`: places engines on GPUs, and supervises them and their gateway."""
