"""Whether the torch.compile cache key includes the linear kernel that a model was compiled with."""

import os
import sys
import tempfile
from typing import Any
from unittest import mock

import torch
from vllm.compilation import decorators
from vllm.config import CompilationMode
from vllm.model_executor.layers.linear import ReplicatedLinear

from serving.in_engine.fake_gpu.cuda_platform import B200, set_capability
from serving.in_engine.fake_gpu.layers import worker_context
from serving.in_engine.probes import ProbeFinding, check_cases, probe
from serving.in_engine.probes.formats import config_for


@probe("compile-cache-kernels", "The compile cache reuses a graph that was built for another linear kernel")
def compile_cache_kernels() -> ProbeFinding:
    set_capability(B200)
    os.environ.update(VLLM_CACHE_ROOT=tempfile.mkdtemp(), VLLM_USE_AOT_COMPILE="1", VLLM_DISABLE_COMPILE_CACHE="0")
    # The compiler needs a GPU's libraries, and the cache lookup does not need the compiler.
    sys.modules["vllm.compilation.backends"] = mock.Mock(model_tag="backbone")
    cases = {name: (name,) for name in ("ModelOpt NVFP4", "compressed-tensors NVFP4")}
    return check_cases(_check_cache_key, cases, "each kernel has its own entry in the compile cache")


def _check_cache_key(format: str) -> str | None:
    with worker_context(config_for(format)) as config:
        config.compilation_config.mode = CompilationMode.VLLM_COMPILE
        first, entry = _kernel_and_entry(config)
        if _kernel_and_entry(config) != (first, entry):
            raise RuntimeError("the same model does not find its entry again")
        # As on a host with another driver, or without the kernel's library.
        with mock.patch.object(first, "is_supported", return_value=(False, "not here")):
            second, other_entry = _kernel_and_entry(config)
    if first is second:
        raise RuntimeError(f"{first.__name__} is chosen though it is not supported")
    return f"{second.__name__} gets the graph of {first.__name__}" if entry == other_entry else None


class _CacheLookupError(Exception):
    """Stops the forward call before anything is compiled."""


def _kernel_and_entry(config: Any) -> tuple[type, str]:
    with mock.patch.object(decorators.TorchCompileWithNoGuardsWrapper, "__init__", return_value=None):
        model = _OneLinearModel(vllm_config=config)
    with mock.patch.object(decorators, "_try_load_aot_compiled_fn", side_effect=_CacheLookupError) as look_up:
        try:
            model(torch.zeros(2, 256))
        except _CacheLookupError:
            method = getattr(model.projection, "scheme", model.projection.quant_method)
            return type(method.kernel), look_up.call_args.args[1]
    raise RuntimeError("the compile cache was not queried")


@decorators.support_torch_compile(dynamic_arg_dims={"x": 0})
class _OneLinearModel(torch.nn.Module):
    def __init__(self, *, vllm_config: Any) -> None:
        super().__init__()
        self.projection = ReplicatedLinear(256, 256, quant_config=vllm_config.quant_config, prefix="model.o_proj")

    def forward(self, x: torch.Tensor) -> Any:
        return self.projection(x)
