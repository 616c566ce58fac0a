"""NVFP4 kernels for Hopper, which has no FP4 unit: weights are unpacked to BF16 for its tensor cores."""


def on_hopper() -> bool:
    # Imported late: the tilings and their table are also read where there is no vLLM.
    from vllm.platforms import current_platform

    return bool(current_platform.is_cuda() and current_platform.is_device_capability(90))
