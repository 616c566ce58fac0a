"""Multi-token prediction (MTP) draft models."""

import sys
from typing import Any
from unittest import mock

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from serving.in_engine.fake_gpu.cuda_platform import B200, B300, set_capability
from serving.in_engine.fake_gpu.layers import HIDDEN, VOCABULARY, engine_config, modelopt, worker_context
from serving.in_engine.fake_gpu.stub_modules import StubModule, stubbed_layers
from serving.in_engine.probes import NotInThisReleaseError, ProbeFinding, check_cases, import_or_skip, probe
from serving.in_engine.versions import has_module

# DeepSeek-V3's config, which every release of transformers can read.
_TARGET = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 1,
    "num_nextn_predict_layers": 1,
    "n_routed_experts": 2,
    "num_experts_per_tok": 1,
    "index_topk": 128,
    "tie_word_embeddings": False,
    "quantization_config": modelopt("NVFP4", ignore=["lm_head", "model.layers.1.shared_head*"]),
}
_STUBBED_LAYERS = ("DecoderLayer", "Attention")
# The plan is tuned for this hidden size alone.
_GLM = {"architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa", "hidden_size": 6144}
_GLM_DRAFT = ("vllm.models.deepseek_v32.nvidia.mtp", "DeepseekV32MTP")
_DRAFTS = (_GLM_DRAFT, ("vllm.model_executor.models.deepseek_mtp", "DeepSeekMTP"))


@probe("mtp-draft-head", "GLM's MTP draft model allocates an unused LM head, which breaks NVFP4 loading")
def mtp_draft_head() -> ProbeFinding:
    set_capability(B200)
    return check_cases(
        _check_head,
        {class_name: (module, class_name) for module, class_name in _DRAFTS},
        "no head is built, one in the checkpoint is skipped, and each model runner attaches the target's",
    )


@probe("mtp-eh-proj-plan", "GLM's MTP draft model never builds its low-latency eh_proj plan on SM103 (speed only)")
def mtp_eh_proj_plan() -> ProbeFinding:
    set_capability(B300)
    return check_cases(_check_plan, {_GLM_DRAFT[1]: _GLM_DRAFT}, "eh_proj has its plan")


def _check_plan(module_name: str, class_name: str) -> str | None:
    import_or_skip(module_name)
    config = _mtp_config(_TARGET | _GLM)
    with worker_context(config):
        (layer,) = _build_draft(module_name, class_name, config).model.layers.values()
    if not hasattr(layer, "_eh_plan"):
        raise NotInThisReleaseError("_eh_plan")
    return None if layer._eh_plan else "eh_proj has no plan"


def _check_head(module_name: str, class_name: str) -> str | None:
    config = _mtp_config(_TARGET)
    runners = [_attach_as_runner_v1] if has_module("vllm.v1.spec_decode.eagle") else []
    with worker_context(config):
        for attach_head in (*runners, _attach_as_runner_v2):
            draft = _build_draft(module_name, class_name, config)
            if heads := [layer for layer in draft.modules() if isinstance(layer, ParallelLMHead)]:
                return f"builds a {'BF16' if heads[0].weight.dtype == torch.bfloat16 else 'quantized'} head"
            draft.load_weights(_checkpoint_with_a_head())
            target = _target()
            attach_head(draft, target, config)
            (layer,) = draft.model.layers.values()
            if layer.shared_head.head is not target.lm_head:
                return "is left without a head"
    return None


def _mtp_config(hf_config: dict[str, Any]) -> Any:
    return engine_config(hf_config, speculative_config={"method": "mtp", "num_speculative_tokens": 1})


def _build_draft(module_name: str, class_name: str, config: Any) -> Any:
    module = import_or_skip(module_name)
    draft_class = getattr(module, class_name)
    config.compilation_config.static_forward_context.clear()
    with (
        stubbed_layers(module, lambda cls: cls.__name__.endswith(_STUBBED_LAYERS)),
        mock.patch.object(draft_class, "extract_moe_parameters", _no_redundant_experts, create=True),
    ):
        return draft_class(vllm_config=config)


def _no_redundant_experts(draft: Any, _example_layer: Any) -> None:
    draft.num_redundant_experts = 0


def _checkpoint_with_a_head() -> list[tuple[str, Any]]:
    """Return DeepSeek-V3.2's MTP head weights, plus a scale as if the head were quantized."""
    head = torch.ones(VOCABULARY, HIDDEN)
    layer = "model.layers.1"
    stored = [(f"{layer}.shared_head.head.weight", head), (f"{layer}.shared_head.head.weight_scale", torch.ones(1))]
    return [(f"{layer}.enorm.weight", torch.ones(HIDDEN)), *stored, ("lm_head.weight", head)]


def _target() -> Any:
    target = StubModule()
    target.model = StubModule()
    target.model.embed_tokens = torch.nn.Embedding(VOCABULARY, HIDDEN)
    target.lm_head = ParallelLMHead(VOCABULARY, HIDDEN)
    return target


def _attach_as_runner_v1(draft: Any, target: Any, config: Any) -> None:
    from vllm.v1.spec_decode.eagle import EagleProposer

    proposer = mock.Mock(model=draft, vllm_config=config, use_local_argmax_reduction=False)
    EagleProposer._maybe_share_lm_head(proposer, target)


def _attach_as_runner_v2(draft: Any, target: Any, config: Any) -> None:
    from vllm.v1.worker.gpu.spec_decode.eagle import utils

    # It only tags the model for the compiler, whose import needs the compiled kernels.
    sys.modules["vllm.compilation.backends"] = mock.MagicMock()
    with mock.patch.object(utils, "get_model", return_value=draft):
        utils.load_eagle_model(target, config)
