"""Qwen3-Omni's LM head, which needs a module prefix to match the quantization ignore list."""

from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.utils import configure_quant_config

from serving.in_engine.fake_gpu.cuda_platform import B200, set_capability
from serving.in_engine.fake_gpu.layers import HIDDEN, TINY_MOE, engine_config, modelopt, worker_context
from serving.in_engine.fake_gpu.stub_modules import stubbed_layers
from serving.in_engine.probes import ProbeFinding, check_cases, import_or_skip, probe

_OK_DETAIL = "an ignored head stays BF16"


@probe("head-prefix", "Qwen3-Omni's BF16 LM head is allocated as NVFP4, and fails to load")
def head_prefix() -> ProbeFinding:
    return check_cases(_check_head, {"Thinker": ("vllm.model_executor.models.qwen3_omni_moe_thinker",)}, _OK_DETAIL)


@probe("omni-head-prefix", "vllm-omni allocates the Thinker's BF16 LM head as NVFP4", needs="omni")
def omni_head_prefix() -> ProbeFinding:
    module = "vllm_omni.model_executor.models.qwen3_omni.qwen3_omni_moe_thinker"
    return check_cases(_check_head, {"Thinker": (module,)}, _OK_DETAIL)


def _check_head(module_name: str) -> str | None:
    set_capability(B200)
    module = import_or_skip(module_name)
    model_class = module.Qwen3MoeLLMForCausalLM
    config = engine_config(TINY_MOE | {"quantization_config": modelopt("NVFP4", ignore=["lm_head"])})
    configure_quant_config(config.quant_config, model_class)
    with (
        worker_context(config),
        stubbed_layers(module, lambda cls: cls.__module__ == module_name and cls is not model_class),
    ):
        model = model_class(vllm_config=config)
    (head,) = (layer for layer in model.modules() if isinstance(layer, ParallelLMHead))
    columns = head.weight.shape[1]
    return None if columns == HIDDEN else f"the head has {columns} packed columns for a tensor of {HIDDEN}"
