"""prepare() must scale a copy of the hidden states, because the shared expert reads the original."""

import contextlib
from unittest import mock

import torch
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG

from serving.in_engine.fake_gpu.layers import HIDDEN, call_with_supported_args
from serving.in_engine.probes import ProbeFinding, check_cases, import_or_skip, probe

_CLASSES = {
    "batched": "BatchedPrepareAndFinalize",
    "flashinfer_nvlink_one_sided": "FlashInferNVLinkOneSidedPrepareAndFinalize",
    "flashinfer_nvlink_two_sided": "FlashInferNVLinkTwoSidedPrepareAndFinalize",
}
_TOKENS = 4
_SIZES = {
    "max_num_tokens": _TOKENS,
    "num_experts": 2,
    "num_local_experts": 2,
    "top_k": 1,
    "hidden_size": HIDDEN,
    "x_bytes_per_token": 2 * HIDDEN,
    "x_sf_bytes_per_token": 0,
    "num_dispatchers": 1,
    "rank": 0,
}


class _DispatchReachedError(Exception):
    """Stops prepare() where it would dispatch the tokens to other ranks."""


@probe("router-weight-in-place", "Applying Llama 4's router weight overwrites the shared expert's input")
def in_place() -> ProbeFinding:
    return check_cases(
        _check_input_unchanged, {name: (name,) for name in _CLASSES}, "prepare() does not modify its input"
    )


def _check_input_unchanged(name: str) -> str | None:
    module = import_or_skip(f"vllm.model_executor.layers.fused_moe.prepare_finalize.{name}")
    dispatch = mock.Mock(side_effect=_DispatchReachedError)
    module.get_ep_group = group = mock.Mock()
    manager = group().device_communicator.all2all_manager
    manager.moe_alltoall.dispatch = manager.get_communication().dispatch = dispatch
    module.flashinfer_alltoall_dispatch = dispatch
    module.FlashInferNVLinkOneSidedManager = module.FlashInferNVLinkTwoSidedManager = mock.Mock
    module.get_local_sizes = lambda: [_TOKENS]
    hidden_states = torch.ones(_TOKENS, HIDDEN, dtype=torch.bfloat16)
    with contextlib.suppress(_DispatchReachedError):
        call_with_supported_args(getattr(module, _CLASSES[name]), **_SIZES).prepare(
            a1=hidden_states,
            topk_weights=torch.full((_TOKENS, 1), 0.5),
            topk_ids=torch.zeros(_TOKENS, 1, dtype=torch.int32),
            num_experts=2,
            expert_map=None,
            apply_router_weight_on_input=True,
            quant_config=FUSED_MOE_UNQUANTIZED_CONFIG,
        )
    return None if hidden_states.eq(1).all() else "prepare() scales the caller's tensor"
