"""Dense layers under tensor parallelism, where a rank's shard is not a whole number of scale groups."""

from typing import Any
from unittest import mock

import torch

from serving.in_engine.fake_gpu.cuda_platform import B200, set_capability
from serving.in_engine.fake_gpu.layers import HIDDEN, worker_context
from serving.in_engine.probes import ProbeFinding, check_cases, probe
from serving.in_engine.probes.formats import config_for

_GEMMA_MLP_WIDTH = 2112


@probe("dense-split-groups", "Tensor parallelism splits a dense layer's scale groups, so it loads wrong scales")
def dense_split_groups() -> ProbeFinding:
    set_capability(B200)
    cases = {
        f"{format} at TP{ranks}": (format, group, ranks)
        for format, group in {"compressed-tensors NVFP4": 16, "compressed-tensors MXFP4": 32}.items()
        for ranks in (2, 4, 8)
    }
    return check_cases(_check_scales, cases, "a split between groups loads, and one through a group is rejected")


def _check_scales(format: str, group: int, ranks: int) -> str | None:
    from vllm.model_executor import parameter
    from vllm.model_executor.layers import linear

    groups = _GEMMA_MLP_WIDTH // group
    last_rank: dict[str, Any] = {
        "get_tensor_model_parallel_rank": lambda: ranks - 1,
        "get_tensor_model_parallel_world_size": lambda: ranks,
    }
    stored = torch.arange(groups).remainder(64).to(torch.uint8).expand(HIDDEN, groups)
    with (
        worker_context(config_for(format)) as config,
        mock.patch.multiple(linear, **last_rank),
        mock.patch.multiple(parameter, **last_rank),
    ):
        try:
            layer = linear.RowParallelLinear(
                _GEMMA_MLP_WIDTH, HIDDEN, bias=False, quant_config=config.quant_config, prefix="mlp.down_proj"
            )
            scales = layer.weight_scale
            scales.weight_loader(scales, stored.contiguous().view(scales.dtype))
        except ValueError:
            if groups % ranks:
                return None
            raise
    channels = _GEMMA_MLP_WIDTH // ranks
    expected = stored.repeat_interleave(group, dim=1)[:, -channels:]
    actual = scales.data.view(torch.uint8).repeat_interleave(group, dim=1)
    return None if torch.equal(actual, expected) else "the last rank loads the scales of other channels"
