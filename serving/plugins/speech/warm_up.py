"""Runs, before a stage is ready, the kernels that vLLM's warm-up and graph capture leave to the first requests.

Triton compiles a kernel again for each combination of its constants, and of whether each integer is 1, each integer is
a multiple of 16, and each pointer is aligned. A compilation stops every stream for up to seconds.
"""

import time
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy
import torch
from vllm import SamplingParams
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.fused_moe import try_get_optimal_moe_config
from vllm.model_executor.warmup.jit_warmup import VllmJitKernel
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores
from vllm_omni.worker_v2.model_states import eager_mtp_kernels

from serving.plugins.hopper.vllm.compat import logger

_INTEGER_CLASSES = (1, 2, 16)
# The most that OpenAI's API allows.
_TOP_LOGPROBS = 20
# cuDNN builds a plan for each number of seconds. A longer clip waits for its plan, but for no compiler.
_AUDIO_SECONDS = 30

Step = Callable[[Any], None]


class WarmUp(VllmJitKernel):
    """vLLM runs this before it captures graphs, resets the random seed and starts its JIT monitor.

    Each step takes the stage's model, and writes only to its own tensors and to state that a new request resets.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model = model

    def get_warmup_keys(self) -> list[Step]:
        own = {"thinker": (_encode_audio, _encode_images), "talker": (_store_frames,)}[self._model.model_stage]
        return [_sample, _score, _run_unquantized_experts, *own]

    def compile(self, step: Step) -> None:
        start = time.perf_counter()
        with torch.inference_mode():
            step(self._model)
        torch.accelerator.synchronize()
        name = step.__name__.replace("_", " ").strip()
        logger.info("The %s's warm-up took %.1f s to %s.", self._model.model_stage, time.perf_counter() - start, name)


def _zeros(model: Any, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    config = model.vllm_config
    return torch.zeros(shape, dtype=dtype or config.model_config.dtype, device=config.device_config.device)


def _logits(model: Any, rows: int) -> Any:
    return model.compute_logits(model.embed_input_ids(_zeros(model, rows, dtype=torch.int64)))


def _sampling_params() -> Iterator[SamplingParams]:
    yield SamplingParams(temperature=0)
    yield SamplingParams(min_tokens=1, stop_token_ids=[0], structured_outputs=StructuredOutputsParams(json_object=True))
    # A batch with a seed runs on Triton's kernels, and any other on FlashInfer's.
    for seed, (top_k, top_p) in product((0, None), ((50, 1.0), (0, 0.9), (50, 0.9))):
        yield SamplingParams(seed=seed, top_k=top_k, top_p=top_p)


def _sample(model: Any) -> None:
    """Top-p splits each row by a power of two that depends on the batch size."""
    sampler, most = model.runner_sampler, model.vllm_config.scheduler_config.max_num_seqs
    for params in _sampling_params():
        sampler.add_request(0, params)
        sampler.apply_staged_writes()
        for rows in sorted({most, *(2**power for power in range(most.bit_length()))}):
            int64, int32 = (_zeros(model, rows, dtype=dtype) for dtype in (torch.int64, torch.int32))
            on_host = numpy.zeros(rows, dtype=numpy.intp)
            sampler.sample(
                _logits(model, rows),
                expanded_idx_mapping=int64,
                idx_mapping=int64,
                idx_mapping_np=on_host,
                pos=int64,
                input_ids=int32,
                expanded_local_pos=int32,
                seq_lens_upper_bound_np=on_host + 1,
            )
        # The kernels read the parameters from host memory, which the next request overwrites.
        torch.accelerator.synchronize()


def _score(model: Any) -> None:
    logits, tokens = _logits(model, 1), _zeros(model, 1, dtype=torch.int64)
    for count in range(1 + _TOP_LOGPROBS):
        compute_topk_scores(logits, count, tokens)


def _run_unquantized_experts(model: Any) -> None:
    """Graph capture covers the small batches. Above those, the tile sizes depend on the number of tokens."""
    block = next((each for each in model.modules() if type(each).__name__ == "Qwen3MoeSparseMoeBlock"), None)
    if block is None or not hasattr(block.experts.routed_experts.quant_method, "unquantized_backend"):
        return
    config, moe, top_k = model.vllm_config, block.experts.moe_config, block.experts.router.top_k
    experts, hidden, width = moe.num_local_experts, moe.hidden_dim, moe.intermediate_size_per_partition
    captured = config.compilation_config.max_cudagraph_capture_size or 0
    sizes: dict[tuple[str, bool], int] = {}
    for tokens in range(captured + 1, config.scheduler_config.max_num_batched_tokens + 1):
        tiles = try_get_optimal_moe_config((experts, 2 * width, hidden), (experts, hidden, width), top_k, None, tokens)
        sizes.setdefault((str(tiles), tokens * top_k % 16 == 0), tokens)
    for tokens in sizes.values():
        with set_forward_context(None, config, num_tokens=tokens):
            block(_zeros(model, tokens, hidden))


def _store_frames(model: Any) -> None:
    """The runner's kernels before and after the code predictor, with the types that the runner gives them."""
    table, groups = model.talker.embed_tokens.weight, model.talker.num_code_groups
    for rows in _INTEGER_CLASSES:
        hidden, inputs, states, steps = (_zeros(model, rows, table.shape[1]) for _ in range(4))
        meta, ids, codes, stored = (
            _zeros(model, *shape, dtype=torch.int64) for shape in ((5 * rows,), (rows,), (rows, groups), (rows, groups))
        )
        tokens = _zeros(model, rows, dtype=torch.int32)
        starts = torch.arange(rows + 1, dtype=torch.int32, device=tokens.device)
        valid = _zeros(model, rows, dtype=torch.int8)
        places = eager_mtp_kernels.eager_pre(
            meta, rows, starts, ids[:, None], hidden, table, ids, inputs, states, steps
        )
        eager_mtp_kernels.eager_post(
            meta, rows, *places, inputs, states, codes, stored, tokens, valid, None, None, model._codebook_vocab_size
        )
        eager_mtp_kernels.settled_frames(meta, rows, states, steps, inputs)


def _encode_audio(model: Any) -> None:
    if not model.multimodal_config.get_limit_per_prompt("audio"):
        return
    settings = model.thinker_config.audio_config
    for seconds in range(1, 1 + _AUDIO_SECONDS):
        frames = seconds * 2 * settings.n_window
        model.embed_multimodal(
            input_audio_features=_zeros(model, settings.num_mel_bins, frames),
            audio_feature_lengths=torch.tensor([frames], device="cpu"),
            feature_attention_mask=torch.ones(1, frames, dtype=torch.int32, device="cpu"),
        )


def _encode_images(model: Any) -> None:
    """RoPE's kernel depends on whether the number of patches is a multiple of 16."""
    if not any(map(model.multimodal_config.get_limit_per_prompt, ("image", "video"))):
        return
    settings = model.thinker_config.vision_config
    width = settings.in_channels * settings.temporal_patch_size * settings.patch_size**2
    for side in (settings.spatial_merge_size, 4 * settings.spatial_merge_size):
        grid = torch.tensor([[1, side, side]], device="cpu")
        model.embed_multimodal(pixel_values=_zeros(model, side * side, width), image_grid_thw=grid)
