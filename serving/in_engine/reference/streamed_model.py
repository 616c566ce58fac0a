"""Runs a model with only one layer's weights in memory at a time.

The model's own `forward` is called once per layer. Earlier layers return the saved hidden state, and an exception stops
the call after the current layer. So masks, positions and scalings all come from Transformers.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import Parameter
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from serving.in_engine.reference import CheckpointError
from serving.in_engine.reference.experts import StreamedExperts, is_streamable_experts
from serving.in_engine.reference.formats import Matrix
from serving.in_engine.reference.model_builder import (
    build_meta_model,
    decoder_layers,
    tensor_renamer,
    weight_only_layers,
)
from serving.in_engine.reference.rounding import Rounding
from serving.in_engine.reference.weights import Weights

_LOGIT_CHUNK_POSITIONS = 512
_INDEXER_OUTPUTS = (".indexer.wq_b", ".indexer.k_norm")
_SDPA = ALL_ATTENTION_FUNCTIONS["sdpa"]


@dataclass
class ForwardPass:
    """A batch of texts, with its rounding and its hidden state after the last layer that ran."""

    ids: torch.Tensor
    rounding: Rounding
    weakening: float = 0
    """The fraction of the middle layer's residual update to drop, which simulates a fault."""
    state: Any = None


class _LayerDoneError(Exception):
    pass


class StreamedModel:
    def __init__(self, config: Any, shards: list[Path], device: str) -> None:
        whole = build_meta_model(config, device)
        self._names = {module: name for name, module in whole.named_modules()}
        self._tied = whole.get_expanded_tied_weights_keys(all_submodels=True)
        self._weights = Weights(shards, tensor_renamer(whole), device, weight_only_layers(config))
        self._model = getattr(whole, "thinker", whole)
        decoder, self._layers = decoder_layers(self._model)
        self._head: Any = self._model.get_output_embeddings() or getattr(self._model, "lm_head", None)
        if self._head is None:
            raise CheckpointError(f"{type(whole).__name__} predicts no tokens.")
        self._pass = ForwardPass(torch.empty(0), Rounding())
        self._matrices: dict[Any, Matrix] = {}
        self._streamed = {module for module in self._layers.modules() if is_streamable_experts(module)}
        self._intercept(decoder)
        outer = [module for child in decoder.children() if child is not self._layers for module in child.modules()]
        self._load([decoder, *outer, self._head])

    @property
    def depth(self) -> int:
        return len(self._layers)

    def has_nvfp4(self) -> bool:
        return self._weights.has_nvfp4()

    def advance(self, passes: list[ForwardPass], number: int) -> None:
        """Run each pass through layer `number`."""
        layer = self._layers[number]
        with self._loaded(layer), self._replaying(number):
            for self._pass in passes:
                weakening = self._pass.weakening if number == self.depth // 2 else 0
                hook = layer.register_forward_hook(partial(self._save_state_and_stop, weakening))
                with hook, contextlib.suppress(_LayerDoneError):
                    self._model(input_ids=self._pass.ids, use_cache=False)

    def scores(self, done: ForwardPass, positions: torch.Tensor) -> tuple[list[float], list[int]]:
        """Return the next token's log-probability, and the top token, at these positions of the flattened batch."""
        self._pass, logprobs, top = done, [], []
        with self._replaying(self.depth):
            for chunk in positions.split(_LOGIT_CHUNK_POSITIONS):
                with self._head.register_forward_pre_hook(partial(_select_positions, chunk)):
                    logits = done.rounding.value(self._model(input_ids=done.ids, use_cache=False).logits[0])
                logprobs += logits.log_softmax(-1).gather(1, done.ids.flatten()[chunk + 1, None])[:, 0].tolist()
                top += logits.argmax(-1).tolist()
        return logprobs, top

    def _intercept(self, decoder: Any) -> None:
        for module in (*decoder.modules(), self._head):
            if self._names[module].endswith(_INDEXER_OUTPUTS):
                module.register_forward_hook(lambda _module, _inputs, output: self._pass.rounding.indexed(output))
            if module in self._streamed:
                StreamedExperts(self._names[module], module, self._weights, lambda: self._pass.rounding)
            elif type(module) is torch.nn.Linear:
                module.forward = partial(self._linear, module)
                continue
            module.register_forward_hook(self._round_output)

    def _linear(self, module: Any, inputs: torch.Tensor) -> torch.Tensor:
        return self._pass.rounding.linear(inputs, self._matrices[module], module.bias)

    def _round_output(self, _module: Any, _inputs: Any, output: Any) -> Any:
        return self._pass.rounding.value(output) if isinstance(output, torch.Tensor) else output

    def _attend(self, module: Any, query: Any, key: Any, value: Any, *more: Any, **options: Any) -> Any:
        # The kernels for an FP8 KV cache quantize the query too.
        return _SDPA(module, *map(self._pass.rounding.cached, (query, key, value)), *more, **options)

    def _save_state_and_stop(self, weakening: float, _layer: Any, inputs: Any, output: Any) -> None:
        if weakening:
            (output if isinstance(output, torch.Tensor) else output[0]).lerp_(inputs[0], weakening)
        self._pass.state = output
        raise _LayerDoneError

    @contextlib.contextmanager
    def _replaying(self, count: int) -> Iterator[None]:
        for layer in self._layers[:count]:
            layer.forward = lambda *_, **__: self._pass.state
        ALL_ATTENTION_FUNCTIONS["sdpa"] = self._attend
        try:
            yield
        finally:
            ALL_ATTENTION_FUNCTIONS["sdpa"] = _SDPA
            for layer in self._layers[:count]:
                del layer.forward

    @contextlib.contextmanager
    def _loaded(self, layer: Any) -> Iterator[None]:
        modules = [module for module in layer.modules() if module not in self._streamed]
        replaced = self._load(modules)
        try:
            yield
        finally:
            for module, name, tensor in replaced:
                setattr(module, name, tensor)
                self._matrices.pop(module, None)
            self._weights.unmap()

    def _load(self, modules: list[Any]) -> list[tuple[Any, str, Any]]:
        """Load the modules' weights. Return the meta tensors that they replace."""
        replaced, read = [], {}
        for module in modules:
            for name, empty in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                if not empty.is_meta:
                    continue
                full_name = f"{self._names[module]}.{name}"
                source = self._tied.get(full_name, full_name)
                if source not in read:
                    read[source] = self._weights.matrix(source)
                values = read[source].values
                if values.squeeze().shape != empty.squeeze().shape:
                    raise CheckpointError(f"{source} is {list(values.shape)}, and must be {list(empty.shape)}.")
                values = values.view(empty.shape)
                setattr(
                    module, name, Parameter(values, requires_grad=False) if isinstance(empty, Parameter) else values
                )
                if name == "weight":
                    self._matrices[module] = read[source]
                replaced.append((module, name, empty))
        return replaced


def _select_positions(positions: torch.Tensor, _head: Any, inputs: Any) -> Any:
    return inputs[0].flatten(0, 1)[None, positions]
