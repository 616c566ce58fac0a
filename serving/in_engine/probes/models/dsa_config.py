"""GLM-5 and DeepSeek-V3.2 with a config.json that omits settings which Transformers hard-codes."""

from typing import Any
from unittest import mock

import torch
from vllm.model_executor.layers.attention import MLAAttention

from serving.in_engine.fake_gpu.cuda_platform import B200, set_capability
from serving.in_engine.fake_gpu.layers import HIDDEN, VOCABULARY, engine_config, worker_context
from serving.in_engine.fake_gpu.stub_modules import StubModule
from serving.in_engine.probes import ProbeFinding, check_cases, import_or_skip, probe

_SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "moe_intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 0,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "n_routed_experts": 4,
    "num_experts_per_tok": 1,
    "n_group": 1,
    "topk_group": 1,
    "index_topk": 2048,
    "max_position_embeddings": 256,
}
_GLM = _SHARED | {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "indexer_types": ["full", "shared"],
}
_DEEPSEEK = _SHARED | {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"}


@probe("dsa-config-defaults", "GLM attends to the wrong tokens, or routes wrongly, if its config omits a key")
def dsa_config_defaults() -> ProbeFinding:
    set_capability(B200)
    cases = {
        "GLM": (_check_layers, _GLM, True),
        "DeepSeek-V3.2": (_check_layers, _DEEPSEEK, False),
        "GLM without interleaving": (_check_rejected, _GLM, "indexer_rope_interleave", False),
        "DeepSeek-V3.2 with interleaving": (_check_rejected, _DEEPSEEK, "indexer_rope_interleave", True),
        "GLM with softmax routing": (_check_rejected, _GLM, "scoring_func", "softmax"),
        "GLM with attention biases": (_check_rejected, _GLM, "attention_bias", True),
    }
    return check_cases(lambda check, *arguments: check(*arguments), cases, "is built as in Transformers, or rejected")


def _check_layers(hf_config: dict[str, Any], interleaved: bool) -> str | None:
    config = engine_config(hf_config, speculative_config={"method": "mtp", "num_speculative_tokens": 1})
    with worker_context(config):
        second = _decoder_layer(config, config.model_config.hf_config, 1)
        draft = _decoder_layer(config, config.speculative_config.draft_model_config.hf_config, 2)
    problems: dict[str, bool] = {}
    for name, layer in {"the model": second, "its draft model": draft}.items():
        problems |= {
            f"{name} has the wrong RoPE in its indexer": layer.self_attn.indexer_rope_emb.is_neox_style == interleaved,
            f"{name} routes by softmax": layer.mlp.experts.routed_experts.scoring_func != "sigmoid",
            f"{name} has no routing bias": layer.mlp.gate.e_score_correction_bias is None,
        }
    shares_indexer = "indexer_types" in hf_config
    problems["`indexer_types` is ignored"] = (second.self_attn.indexer is None) != shares_indexer
    return ", ".join(problem for problem, found in problems.items() if found) or None


def _decoder_layer(config: Any, hf_config: Any, number: int) -> Any:
    """Build a decoder layer without its attention backend and indexer, which need compiled kernels."""
    model = import_or_skip("vllm.models.deepseek_v32.nvidia.model")

    def no_backend(attention: Any, **_: Any) -> None:
        torch.nn.Module.__init__(attention)
        vars(attention).update(layer_name="", kv_cache_dtype="auto", impl=mock.Mock())
        vars(attention).update(use_pcp=False, use_shardq=False, supports_dense_mha_prefill=False)

    with (
        mock.patch.object(MLAAttention, "__init__", no_backend),
        mock.patch.object(model.DeepseekV32Attention, "indexer_cls", _NoIndexer),
    ):
        return model.DeepseekV32DecoderLayer(config, f"{hf_config.model_type}.layers.{number}", config=hf_config)


class _NoIndexer(StubModule):
    k_cache = mock.Mock()


def _check_rejected(hf_config: dict[str, Any], key: str, value: Any) -> str | None:
    try:
        engine_config(hf_config | {key: value})
    except ValueError as error:
        if f"{key}={value!r}" in str(error):
            return None
        raise
    return "is accepted, and differs from Transformers"
