"""Run by an engine's interpreter: GLM's real model class in two pipeline stages, with layers that compute nothing."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.models.deepseek_v32.nvidia import model as glm
from vllm.transformers_utils.config import get_config

TOKENS = 2


def topk_source_by_layer(folder):
    """Return, for each layer, the index of the layer whose indexer produced the top-k that it uses."""
    config, sources = get_config(folder, trust_remote_code=False), []

    class Layer(torch.nn.Module):
        def __init__(self, prefix, topk_indices_buffer, **_):
            super().__init__()
            self.number, self.topk = int(prefix.rpartition(".")[2]), topk_indices_buffer.fill_(-1)

        def forward(self, _positions, hidden, *_):
            if config.indexer_types[self.number] == "full":
                self.topk.fill_(self.number)
            sources.append(int(self.topk[0, 0]))
            if len(sources) == config.num_hidden_layers:
                raise StopIteration  # what follows needs a GPU
            return hidden, hidden

    engine = VllmConfig()
    with (
        set_current_vllm_config(engine),
        mock.patch.object(parallel_state, "_TP", SimpleNamespace(world_size=1, all_reduce=lambda tensor: tensor)),
        mock.patch.multiple(
            glm, DeepseekV32DecoderLayer=Layer, make_input_embedding=mock.DEFAULT, has_full_vocab_on_rank=mock.DEFAULT
        ),
        contextlib.suppress(StopIteration),
    ):
        engine.model_config = SimpleNamespace(hf_config=config)
        sent = None
        for rank in range(2):
            stage = SimpleNamespace(world_size=2, rank_in_group=rank, is_first_rank=rank == 0, is_last_rank=rank == 1)
            with mock.patch.object(parallel_state, "_PP", stage):
                model = glm.DeepseekV32Model(vllm_config=engine, prefix="model")
                sent = model.forward(None, torch.arange(TOKENS), sent, torch.zeros(TOKENS, config.hidden_size))
    return sources
