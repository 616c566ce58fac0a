"""Qwen3-Omni's speech stages under vllm-omni: faster kernels, less host work, and scores for `patchbay eval`."""

from importlib.util import find_spec


def register() -> None:
    """The `vllm.general_plugins` entry point. It runs before a stage resolves its model class, which vLLM caches."""
    if find_spec("vllm_omni"):
        from vllm_omni.model_executor.models.registry import OmniModelRegistry

        model = "serving.plugins.speech.model:Qwen3Omni"
        OmniModelRegistry.register_model("Qwen3OmniMoeForConditionalGeneration", model)
