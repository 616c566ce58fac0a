"""Installed in CI's Python. With less garbage collection, a script that imports vLLM or torch takes a third less CPU.

Patchbay's launcher does the like for the engines that it starts. Nothing changes outside an engine's environment.
"""

import atexit
import gc
import sys

if sys.prefix.split("/")[-2] == "engines":
    gc.set_threshold(100_000)
    # Python collects several times as it exits, and skips frozen objects.
    atexit.register(gc.freeze)
