"""The engines that are compared: their checkpoints, their flags and the GPU memory that they take."""

import json
from dataclasses import dataclass
from pathlib import Path

from testkit.checkpoints.formats import BLOCK_FP8, COMPRESSED_FP8, MODELOPT_FP8
from testkit.checkpoints.random_models import gemma, gemma_draft, llama, qwen3_thinker_text, qwen36
from testkit.engines.random_stack import FUSED_LAYERS, FUSED_MOE

MODELS = ("qwen3-omni", "gemma-4", "llama-4", "qwen3.6")
NAMES = ("patchbay", "stock", "stock-fp8", "patchbay-mtp")
# The same for every engine. By default a prefill of over 512 tokens has no CUDA graph, and waits for Python.
FLAGS = ("--max-model-len", "8192", "--max-num-seqs", "256")
FLAGS += ("--compilation-config", json.dumps({"max_prefill_cudagraph_capture_tokens": 1024}))
# Activations, CUDA graphs and the context.
OVERHEAD_GIB = 6
DRAFT_TOKENS, DRAFT_STREAMS = 4, 32


@dataclass(frozen=True)
class EngineConfig:
    model: str
    name: str
    checkpoint: Path
    weights_gib: float
    cache_gib: float
    flags: tuple = ()
    logged: str = ""
    """Text that its log must contain, to show which kernels it runs."""
    drafts: bool = False

    def __str__(self):
        return f"{self.model}-{self.name}"

    @property
    def gib(self):
        return self.weights_gib + self.cache_gib + OVERHEAD_GIB

    def runs(self, workload):
        return not self.drafts or (workload.streams <= DRAFT_STREAMS and workload.output > 1)


def _qwen(folder):
    # The KV cache holds the largest workload, so that no stream is preempted.
    nvfp4 = qwen3_thinker_text(folder / "qwen3-nvfp4")
    yield EngineConfig("qwen3-omni", "patchbay", nvfp4, 17, 8, FLAGS, FUSED_LAYERS)
    yield EngineConfig("qwen3-omni", "stock", nvfp4, 17, 8, FLAGS, "Humming")
    yield EngineConfig("qwen3-omni", "stock-fp8", qwen3_thinker_text(folder / "qwen3-fp8", BLOCK_FP8), 29, 8, FLAGS)


def _gemma(folder):
    nvfp4, flags = gemma(folder / "gemma-nvfp4"), (*FLAGS, "--language-model-only", "--kv-cache-dtype", "fp8")
    # Its widest heads run on FlashAttention 4, which on Hopper launches every split whatever the context's length.
    flags += ("--attention-config", json.dumps({"flash_attn_max_num_splits_for_cuda_graph": 8}))
    yield EngineConfig("gemma-4", "patchbay", nvfp4, 17, 9, flags, FUSED_LAYERS)
    yield EngineConfig("gemma-4", "stock", nvfp4, 18, 9, flags, "Humming")
    # Its experts' width is no multiple of 128, so the published FP8 export has per-channel scales.
    yield EngineConfig("gemma-4", "stock-fp8", gemma(folder / "gemma-fp8", storage=COMPRESSED_FP8), 25, 9, flags)
    draft = {"method": "mtp", "model": str(gemma_draft(folder / "gemma-draft")), "num_speculative_tokens": DRAFT_TOKENS}
    draft |= {"draft_lm_head_quantization": "fp8"}
    flags += ("--speculative-config", json.dumps(draft), "--max-num-seqs", str(DRAFT_STREAMS))
    yield EngineConfig("gemma-4", "patchbay-mtp", nvfp4, 18, 2, flags, FUSED_LAYERS, drafts=True)


def _llama(folder):
    flags = (*FLAGS, "--language-model-only", "--kv-cache-dtype", "fp8", "--max-num-batched-tokens", "8192")
    yield EngineConfig("llama-4", "patchbay", llama(folder / "llama-nvfp4", 48), 64, 8, flags, FUSED_LAYERS)
    # Stock is wrong or crashes on every NVFP4 backend, on FP8 backends other than Triton, and on FlashAttention 4.
    flags += ("--moe-backend", "triton", "--attention-config", json.dumps({"flash_attn_version": 3}))
    yield EngineConfig("llama-4", "stock-fp8", llama(folder / "llama-fp8", 48, MODELOPT_FP8), 106, 8, flags)


def _qwen36(folder):
    # The KV cache also holds a DeltaNet state for each stream.
    nvfp4, flags = qwen36(folder / "qwen36-nvfp4"), (*FLAGS, "--language-model-only")
    yield EngineConfig("qwen3.6", "patchbay", nvfp4, 20, 22, flags, FUSED_MOE)
    yield EngineConfig("qwen3.6", "stock", nvfp4, 20, 22, flags)
    yield EngineConfig("qwen3.6", "stock-fp8", qwen36(folder / "qwen36-fp8", BLOCK_FP8), 34, 22, flags)


def engine_configs(models, names, folder):
    """Writes their checkpoints, which have no weights, under `folder`."""
    builders = dict(zip(MODELS, (_qwen, _gemma, _llama, _qwen36), strict=True))
    return [each for model in dict.fromkeys(models) for each in builders[model](folder) if each.name in names]


def batches(chosen, gpu_gib):
    """Groups the engines into batches that fit the GPU together, keeping a model's engines together if possible."""
    groups = []
    for model in dict.fromkeys(each.model for each in chosen):
        own = [each for each in chosen if each.model == model]
        for some in [own] if _gib(own) <= gpu_gib else [[each] for each in own]:
            if groups and _gib(groups[-1] + some) <= gpu_gib:
                groups[-1] += some
            else:
                groups.append(some)
    return groups


def _gib(group):
    return sum(each.gib for each in group)
