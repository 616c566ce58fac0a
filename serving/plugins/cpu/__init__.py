"""Runs the official CUDA wheel of vLLM on a CPU, for the demo and the tests."""

import os


def select_platform() -> str | None:
    """The `vllm.platform_plugins` entry point. Returns None unless the cpu preset enables the platform."""
    return "serving.plugins.cpu.platform.TorchCpuPlatform" if os.environ.get("PATCHBAY_CPU_PLATFORM") == "1" else None
