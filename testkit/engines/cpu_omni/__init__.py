"""vllm-omni's real stages and V2 runner on the CPU, for tests. Triton's kernels run in its interpreter.

With this folder on PYTHONPATH, vllm-omni finds the platform through the entry point in `cpu_omni-0.dist-info`.
"""


def select_platform():
    return "testkit.engines.cpu_omni.omni_platform.CpuOmniPlatform"
