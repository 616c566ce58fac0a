"""Removed vLLM flags and variables that guides still show. Consulted only for names that vLLM does not know."""

import re

# The replacement flag, or None if there is none.
_REPLACEMENTS = {
    r"VLLM_USE_FLASHINFER_MOE_\w+|VLLM_FLASHINFER_MOE_BACKEND": "--moe-backend",
    r"VLLM_ATTENTION_BACKEND": "--attention-backend",
    r"VLLM_ALL2ALL_BACKEND": "--all2all-backend",
    r"VLLM_NVFP4_GEMM_BACKEND": "--linear-backend",
    r"--guided-decoding-\S+": "--structured-outputs-config",
    r"--rope-(scaling|theta)": "--hf-overrides",
    r"--disable-log-requests": "--no-enable-log-requests",
    r"--speculative-model|--num-speculative-tokens": "--speculative-config",
    r"--enable-reasoning": "--reasoning-parser",
    r"--task": "--runner",
    r"VLLM_USE_V1|--swap-space|--num-scheduler-steps|--use-v2-block-manager|--max-seq-len-to-capture": None,
}


def was_removed(name: str) -> bool:
    return any(re.fullmatch(pattern, name) for pattern in _REPLACEMENTS)


def replacement_for(name: str) -> str | None:
    return next((replacement for pattern, replacement in _REPLACEMENTS.items() if re.fullmatch(pattern, name)), None)
