"""Gemma-4's MTP draft model."""

import sys
from types import SimpleNamespace
from unittest import mock

from serving.in_engine import versions
from serving.in_engine.fake_gpu.layers import engine_config, worker_context
from serving.in_engine.probes import ProbeFinding, absent, not_applicable, present, probe

_SPECULATOR = "vllm.v1.worker.gpu.spec_decode.gemma4.speculator"
_TARGET = "model.layers.0.self_attn.attn"
_SCALES = {"_k_scale": 2.0, "_v_scale": 3.0}


@probe("draft-kv-scales", "Gemma-4's MTP draft model reads the shared FP8 KV cache without its scales")
def draft_kv_scales() -> ProbeFinding:
    if not versions.has_module(_SPECULATOR):
        return not_applicable("this release has no Gemma-4 draft model")
    # Importing vLLM's compiler needs its compiled kernels.
    sys.modules["vllm.compilation.backends"] = mock.MagicMock()
    from vllm.model_executor.layers.attention import Attention
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
    from vllm.v1.worker.gpu.spec_decode.gemma4.speculator import Gemma4Speculator

    with worker_context(engine_config(kv_cache_dtype="fp8")) as config:
        target, draft = (
            Attention(1, 128, 1.0, cache_config=config.cache_config, prefix=name, attn_backend=TritonAttentionBackend)
            for name in (_TARGET, "draft")
        )
    for name, scale in _SCALES.items():
        getattr(target, name).fill_(scale)
        setattr(target, f"{name}_float", scale)
    speculator = mock.Mock(**{"vllm_config.compilation_config": config.compilation_config})
    for model_config in (speculator.vllm_config.model_config, speculator.speculative_config.draft_model_config):
        model_config.hf_config.get_text_config.return_value = SimpleNamespace(layer_types=["full_attention"])
    model = mock.Mock(**{"model.layers": [mock.Mock(**{"self_attn.attn": draft})]})
    if hasattr(Gemma4Speculator, "_share_target_kv_scales"):
        draft.kv_sharing_target_layer_name = _TARGET
        Gemma4Speculator._share_target_kv_scales(speculator, model)
    else:
        Gemma4Speculator._setup_gemma4_kv_sharing(speculator, model, {_TARGET})
    assert draft.kv_sharing_target_layer_name == _TARGET
    if all(getattr(draft, name) == getattr(draft, f"{name}_float") == scale for name, scale in _SCALES.items()):
        return absent("the draft has the target's scales")
    return present(f"keys that were written with a scale of 2 are read with one of {float(draft._k_scale):g}")


@probe("gemma-draft-head", "Gemma-4's MTP draft model cannot quantize its LM head (speed only)")
def gemma_draft_head() -> ProbeFinding:
    from vllm.config import SpeculativeConfig

    if not hasattr(SpeculativeConfig, "draft_lm_head_quantization"):
        return absent("this release quantizes no draft model's head")
    from vllm.v1.worker.gpu.spec_decode.gemma4.config import Gemma4MTPSpeculatorConfig

    if "draft_lm_head_quantization" in Gemma4MTPSpeculatorConfig.supported_options:
        return absent("it accepts draft_lm_head_quantization")
    return present("it rejects draft_lm_head_quantization")
