"""Fakes for the parts of an engine that hold no weights: model inspection, the tokenizer and remote code."""

from collections.abc import Callable
from typing import Any

from huggingface_hub import errors
from transformers import dynamic_module_utils
from vllm.config.reasoning import ReasoningConfig
from vllm.model_executor.models import registry
from vllm.multimodal import registry as media_registry

from serving.in_engine.fake_gpu.meta import NotSimulatedError, constant, simulated_values


def install() -> None:
    # The subprocess that inspects a model class would have no fake GPU.
    registry._run_in_subprocess = _inspect_in_process
    errors.OfflineModeIsEnabled.__init__ = _note_offline  # type: ignore[method-assign,assignment]


def _inspect_in_process(inspect: Callable[[], Any]) -> Any:
    try:
        return inspect()
    except Exception as error:
        raise NotSimulatedError(f"the model's code cannot be imported without a GPU: {error}") from error


def _note_offline(self: Exception, *args: object) -> None:
    simulated_values.record()
    ConnectionError.__init__(self, *args)


def skip_tokenizer() -> None:
    """Runs without a tokenizer. A model stays multimodal if it can report its modalities without one."""
    ReasoningConfig.initialize_token_ids = constant(None)
    media_registry.cached_tokenizer_from_config = constant(None)
    create = media_registry.MultiModalRegistry._create_processing_info

    def create_or_raise(*args: Any, **kwargs: Any) -> Any:
        try:
            info = create(*args, **kwargs)
            _ = info.supported_mm_limits
        except Exception as error:
            raise ValueError("vLLM takes this to mean a text model") from error
        return info

    media_registry.MultiModalRegistry._create_processing_info = create_or_raise


def block_remote_code() -> None:
    """Blocks a checkpoint's own code. vllm-omni's deploy files enable trust_remote_code by default."""

    def block(*_: Any, **__: Any) -> None:
        raise NotSimulatedError("the checkpoint brings its own code, which runs only with --trust-remote-code")

    dynamic_module_utils.get_cached_module_file = block
