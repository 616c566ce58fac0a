"""What an engine sets up beside the model. None of it holds weights."""

from collections.abc import Callable
from typing import Any

from huggingface_hub import errors
from transformers import dynamic_module_utils
from vllm.config.reasoning import ReasoningConfig
from vllm.model_executor.models import registry
from vllm.multimodal import registry as media_registry

from serving.in_engine.fake_gpu.meta import StandInGapError, constant, simulated_values


def install() -> None:
    # The child process that inspects a model class would have no stand-ins.
    registry._run_in_subprocess = _inspect_here
    errors.OfflineModeIsEnabled.__init__ = _note_offline  # type: ignore[method-assign,assignment]


def _inspect_here(inspect: Callable[[], Any]) -> Any:
    try:
        return inspect()
    except Exception as error:
        raise StandInGapError(f"the model's code cannot be imported without a GPU: {error}") from error


def _note_offline(self: Exception, *args: object) -> None:
    simulated_values.note()
    ConnectionError.__init__(self, *args)


def leave_out_tokenizer() -> None:
    """For a checkpoint that has none yet. A model that can say without one which media it takes still takes them."""
    ReasoningConfig.initialize_token_ids = constant(None)
    media_registry.cached_tokenizer_from_config = constant(None)
    create = media_registry.MultiModalRegistry._create_processing_info

    def create_or_refuse(*args: Any, **kwargs: Any) -> Any:
        try:
            info = create(*args, **kwargs)
            _ = info.supported_mm_limits
        except Exception as error:
            raise ValueError("vLLM takes this to mean a text model") from error
        return info

    media_registry.MultiModalRegistry._create_processing_info = create_or_refuse


def refuse_remote_code() -> None:
    """vllm-omni's deploy files trust a checkpoint's code without being asked to."""

    def refuse(*_: Any, **__: Any) -> None:
        raise StandInGapError("the checkpoint brings its own code, which runs only with --trust-remote-code")

    dynamic_module_utils.get_cached_module_file = refuse
