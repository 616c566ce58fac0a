"""Starts vLLM's real worker as one rank, and has it load the model and its draft."""

import copy
from unittest import mock

from vllm.distributed import parallel_state
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.multimodal.encoder_budget import MultiModalBudget

from serving.in_engine.fake_gpu.meta import constant, distributed
from tests.sharding.in_engine import experts, linear
from tests.sharding.in_engine.device import OnCpu

# vLLM remembers a model's pipeline stage by its id(), which a later rank's model must not get.
_KEPT_ALIVE = []


def load_rank(config, rank):
    """The models, each with the folder that it was loaded from. A draft comes second."""
    config, loaded, load_weights = copy.deepcopy(config), [], DefaultModelLoader.load_weights

    def load_and_keep(loader, model, model_config):
        load_weights(loader, model, model_config)
        _prepare_for_reading(model)
        loaded.append((model, model_config.model))

    config.load_config.device = "cpu"
    with (
        mock.patch.object(DefaultModelLoader, "load_weights", load_and_keep),
        # It would run the media processor.
        mock.patch.object(MultiModalBudget, "__init__", constant(None)),
        OnCpu(),
    ):
        distributed.start_worker(config, rank).load_model()
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()
    _KEPT_ALIVE.append(loaded)
    return loaded


def reader_of(layer):
    return experts if isinstance(layer, RoutedExperts) else linear


def read(layer):
    return (reader_of(layer).read if reader_of(layer).has_reader(layer) else reader_of(layer).read_as_loaded)(layer)


def _prepare_for_reading(model):
    for layer in model.modules():
        if isinstance(layer, RoutedExperts | LinearBase) and not reader_of(layer).has_reader(layer):
            layer.quant_method.process_weights_after_loading = constant(None)
        if isinstance(layer, LinearBase):
            layer.quant_method.apply = _multiply


def _multiply(layer, inputs, bias=None):
    """MLA dequantizes its `kv_b_proj` by passing the identity through it."""
    return (inputs.float() @ read(layer).values.float().T).to(inputs.dtype)
