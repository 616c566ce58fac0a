"""Runs two independent branches of a layer, such as a dense MLP and the routed experts, on two CUDA streams."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.quantization.utils import marlin_utils

_MAX_TOKENS = 256


@cache
def _shared_stream() -> Any:
    stream = torch.cuda.Stream()
    # cuBLAS and Marlin allocate a workspace for each stream, and that must not come from a CUDA graph's pool.
    with torch.cuda.stream(stream):
        square = torch.zeros(64, 64, dtype=torch.bfloat16, device=torch.cuda.current_device())
        functional.linear(square, square)
        marlin_utils.get_marlin_workspace(square.device)
    return stream


class SideStream:
    """Create it before any CUDA graph is captured. All layers share one stream."""

    def __init__(self) -> None:
        self._stream = _shared_stream()

    def overlap(
        self, tokens: int, on_side: Callable[[], Tensor], on_main: Callable[[], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Returns both results, in the order of the arguments. Neither branch may use a collective.

        Only a small batch in a CUDA graph takes the second stream, which there costs no host time.
        """
        if tokens > _MAX_TOKENS or not torch.cuda.is_current_stream_capturing():
            return on_side(), on_main()
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        main_result = on_main()
        with torch.cuda.stream(self._stream):
            side_result = on_side()
        main.wait_stream(self._stream)
        return side_result, main_result
