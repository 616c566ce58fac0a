"""Turns the dry load's problems into findings that say what to do."""

import re
from collections.abc import Iterable

from serving.messages.dry_load import LAYER_PARTITION, Kind, Problem
from serving.preflight.checkpoint import Checkpoint
from serving.preflight.ignore_lists import explain_by_ignore_list
from serving.preflight.report import Finding

_EXPORT_AGAIN = "Check that config.json belongs to these weights, or export the checkpoint again."
_REMEDIES: dict[Kind, str] = {
    "backend": "Choose another backend, or a checkpoint in a format that this card has kernels for.",
    "config": "Correct the flag or the checkpoint's setting that the message names.",
    "context": "Lower --max-model-len, store the cache in FP8 with --kv-cache-dtype fp8, or use more GPUs.",
    "dtype": _EXPORT_AGAIN,
    "flag": "Correct or remove the flag. `vllm serve --help=all` lists them.",
    "memory": "Use more GPUs or a smaller checkpoint, or change --gpu-memory-utilization.",
    "not-loaded": _EXPORT_AGAIN,
    "not-simulated": "This is a limit of the check and says nothing about the checkpoint. Start it on a GPU to know.",
    "shape": _EXPORT_AGAIN,
    "unused-tensor": "If the model needs it, vLLM does not support this variant. If not, remove the tensor.",
    "variable": "Unset it.",
    "width": "Use another parallel size, expert parallelism or another backend.",
}
# What became of settings that guides still show. Consulted only for a name that vLLM does not know.
_SUCCESSORS = {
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


def advise(problem: Problem, checkpoint: Checkpoint) -> Finding:
    finding = Finding(
        kind=problem.kind,
        severity=problem.severity,
        message=problem.message,
        remedy=_remedy(problem),
        stage=problem.stage,
        tensor=problem.tensor,
        raised_at=problem.raised_at,
    )
    explain_by_ignore_list(problem, checkpoint, finding)
    return finding


def _remedy(problem: Problem) -> str:
    if re.search(r"trust.remote.code", problem.message):
        return "If you trust the checkpoint's code, add --trust-remote-code."
    if problem.kind == "config" and problem.subject == LAYER_PARTITION:
        return f"Use the newest vLLM, or set {LAYER_PARTITION} so that each stage starts at a layer with an indexer."
    if problem.kind in ("flag", "variable") and problem.subject:
        for pattern, successor in _SUCCESSORS.items():
            if re.fullmatch(pattern, problem.subject):
                return f"It was removed. Use {successor}." if successor else "It was removed. Leave it out."
    return f"Did you mean {problem.suggestion}?" if problem.suggestion else _REMEDIES[problem.kind]


def likeness(message: str) -> str:
    """Equal for messages that differ only in the number of a layer, an expert or a shard."""
    return re.sub(r"(?<=[.-])\d+", "N", message)


def grouped(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each trouble, the gravest first."""
    groups: dict[tuple[object, ...], Finding] = {}
    for finding in findings:
        first = groups.setdefault((finding.kind, finding.stage, likeness(finding.message)), finding)
        first.count += first is not finding
    return sorted(groups.values(), key=lambda finding: ("fault", "unknown", "warning").index(finding.severity))
