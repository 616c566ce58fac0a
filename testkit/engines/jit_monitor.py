"""Reads what vLLM's JIT monitor logged."""

import re


def late_compilations(log, workers):
    """Returns each kernel that was compiled after a worker's warm-up, once for each worker."""
    text = log.read_text()
    if (monitors := text.count("Kernel JIT monitor activated")) != workers:
        raise ValueError(f"{monitors} of {workers} workers started the JIT monitor. See {log}.")
    return re.findall(r"compilation during inference: (\w+)", text)
