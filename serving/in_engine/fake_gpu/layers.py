"""Builds real vLLM configs and layers on the fake GPU, across releases whose constructors differ."""

import contextlib
import inspect
import json
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

HIDDEN = 256
VOCABULARY = 512

TINY_MOE = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
}


def checkpoint_folder(hf_config: dict[str, Any]) -> str:
    folder = tempfile.mkdtemp()
    Path(folder, "config.json").write_text(json.dumps(hf_config))
    return folder


def engine_config(hf_config: dict[str, Any] = TINY_MOE, **engine_args: Any) -> Any:
    """Returns the VllmConfig that `vllm serve` builds from this config.json and these options."""
    small = {"max_model_len": 128, "max_num_batched_tokens": 128, "max_num_seqs": 2, "enforce_eager": True}
    arguments = EngineArgs(
        model=checkpoint_folder(hf_config), skip_tokenizer_init=True, dtype="bfloat16", **small | engine_args
    )
    with in_process_inspection():
        return arguments.create_engine_config()


def in_process_inspection() -> contextlib.AbstractContextManager[Any]:
    """Makes vLLM inspect model classes in this process. Its subprocess is slow and would have no fake GPU."""
    return mock.patch.object(registry, "_run_in_subprocess", lambda inspect_class: inspect_class())


@contextlib.contextmanager
def worker_context(config: Any = None) -> Iterator[Any]:
    """Sets up what a worker has when it builds a model: a current config, one-rank process groups and BF16."""
    config = config or engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        if not parallel_state.model_parallel_is_initialized():
            with mock.patch.object(type(current_platform), "is_cuda_alike", lambda _: False):
                parallel_state.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
                parallel_state.initialize_model_parallel(1, 1, backend="gloo")
        yield config


def modelopt(algorithm: str, ignore: Sequence[str] = ()) -> dict[str, Any]:
    """The `quantization_config` of a ModelOpt export."""
    return {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": 16, "ignore": list(ignore)}


def quant_config(method: str, settings: dict[str, Any]) -> Any:
    return get_quantization_config(method).from_config(settings)


def call_with_supported_args(function: Callable[..., Any], **arguments: Any) -> Any:
    """Calls `function` with only the arguments that it accepts in this vLLM release."""
    known = inspect.signature(function).parameters
    return function(**{name: value for name, value in arguments.items() if name in known})


def expert_layer(quant: Any, width: int, *, hidden: int = HIDDEN, gated: bool = True, **options: Any) -> Any:
    """Builds a real MoE layer and returns the module that holds its weights. Call it inside `worker_context`."""
    factory = getattr(fused_moe, "FusedMoEFactory", None) or fused_moe.FusedMoE
    if not gated:
        options["activation"] = "relu2_no_mul"
        known = inspect.signature(factory).parameters
        if "is_act_and_mul" in known:
            options["is_act_and_mul"] = False
        if "ckpt_names" in known:
            options["ckpt_names"] = ("up_proj", "down_proj", None)
    layer = factory(
        hidden_size=hidden,
        intermediate_size=width,
        params_dtype=torch.bfloat16,
        quant_config=quant,
        # vLLM rejects duplicate layer names.
        **{"num_experts": 2, "top_k": 1, "prefix": f"{uuid.uuid4().hex}.layers.0.mlp.experts"} | options,
    )
    return getattr(layer, "routed_experts", layer)


def load_shard(layer: Any, name: str, shard: str, tensor: Any, expert: int = 0) -> None:
    """Pass a checkpoint's tensor through the parameter's own loader. `shard` is w1 (gate), w3 (up) or w2 (down)."""
    parameter = getattr(layer, name)
    parameter.weight_loader(parameter, tensor, f"experts.{name}", shard_id=shard, expert_id=expert)
