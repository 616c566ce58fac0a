"""What an engine sets up beside the model. None of it holds weights."""

from typing import Any

from transformers import dynamic_module_utils
from vllm.config.reasoning import ReasoningConfig
from vllm.model_executor.models import registry
from vllm.multimodal.encoder_budget import MultiModalBudget

from serving.in_engine.stand_ins.meta import StandInGapError, constant


def install() -> None:
    # The child process that inspects a model class would have no stand-ins.
    registry._run_in_subprocess = lambda function: function()
    # These two would load the tokenizer and the media processor.
    ReasoningConfig.initialize_token_ids = constant(None)
    MultiModalBudget.__init__ = constant(None)


def refuse_remote_code() -> None:
    """vllm-omni's deploy files trust a checkpoint's code without being asked to."""

    def refuse(*_: Any, **__: Any) -> None:
        raise StandInGapError("the checkpoint brings its own code, which runs only with --trust-remote-code")

    dynamic_module_utils.get_cached_module_file = refuse
