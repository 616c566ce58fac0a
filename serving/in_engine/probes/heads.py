"""Language heads that are built without the name by which an ignore list knows them."""

from typing import Any
from unittest import mock

from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.utils import configure_quant_config

from serving.in_engine.probes import Finding, examine, import_or_skip, probe
from serving.in_engine.stand_ins.gpu import B200, become
from serving.in_engine.stand_ins.hollow import hollowed
from serving.in_engine.stand_ins.layers import HIDDEN, TINY_MOE, VOCABULARY, building, engine_config, modelopt

_MODELS = "vllm.model_executor.models"
_SOUND = "an ignored head stays BF16"


@probe("head-prefix", "A head that the checkpoint keeps in BF16 is allocated as NVFP4 and fails to load")
def head_prefix() -> Finding:
    models = {
        "qwen3_omni_moe_thinker": ("Qwen3MoeLLMForCausalLM", "lm_head"),
        "afmoe": ("AfmoeForCausalLM", "lm_head"),
        "cohere_asr": ("CohereAsrForConditionalGeneration", "log_softmax.mlp.layer0"),
        "exaone_moe": ("ExaoneMoeForCausalLM", "lm_head"),
        "molmo2": ("Molmo2ForConditionalGeneration", "lm_head"),
        "nemotron_parse": ("NemotronParseForConditionalGeneration", "lm_head"),
        "nemotron_parse3_5": ("RadioMBartPrefixForCausalLM", "lm_head"),
    }
    return examine(_packed_head, {name: (f"{_MODELS}.{name}", *rest) for name, rest in models.items()}, _SOUND)


@probe("omni-head-prefix", "vllm-omni allocates the Thinker's BF16 head as NVFP4", needs="omni")
def omni_head_prefix() -> Finding:
    module = "vllm_omni.model_executor.models.qwen3_omni.qwen3_omni_moe_thinker"
    return examine(_packed_head, {"Thinker": (module, "Qwen3MoeLLMForCausalLM", "lm_head")}, _SOUND)


def _packed_head(module_name: str, class_name: str, name_in_checkpoint: str) -> str | None:
    become(B200)
    module = import_or_skip(module_name)
    model_class = getattr(module, class_name)
    config = engine_config(TINY_MOE | {"quantization_config": modelopt("NVFP4", ignore=[name_in_checkpoint])})
    configure_quant_config(config.quant_config, model_class)
    config.model_config.multimodal_config = mock.MagicMock(mm_encoder_only=False)
    _add_what_the_constructors_read(config.model_config.hf_config)
    with building(config), hollowed(module, lambda cls: cls.__module__ == module_name and cls is not model_class):
        model = model_class(vllm_config=config)
    (head,) = (layer for layer in model.modules() if isinstance(layer, ParallelLMHead))
    columns = head.weight.shape[1]
    return None if columns == HIDDEN else f"the head has {columns} packed columns for a tensor of {HIDDEN}"


def _add_what_the_constructors_read(hf_config: Any) -> None:
    hf_config.update(
        {
            "num_dense_layers": 1,
            "n_group": 1,
            "head": {"num_classes": VOCABULARY, "hidden_size": HIDDEN},
            "d_model": HIDDEN,
            "image_patch_id": 0,
            "causal_vision_prefix": True,
            "add_cross_attention": False,
            "navit_packing": True,
        }
    )
    part = type(hf_config)(**hf_config.to_dict())
    hf_config.encoder = hf_config.llm_config = part
    hf_config.vit_config = hf_config.adapter_config = mock.MagicMock()
    hf_config.decoder = part
