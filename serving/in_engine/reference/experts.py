"""Runs a layer's experts one at a time, since together they may not fit in memory."""

from collections.abc import Callable
from typing import Any

import torch

from serving.in_engine.reference.rounding import Rounding
from serving.in_engine.reference.weights import Weights

_LLAMA_4 = "Llama4TextExperts"


def is_streamable_experts(module: Any) -> bool:
    """Return whether the module is two stacked weights and an activation. Other experts are loaded whole."""
    if type(module).__name__ == _LLAMA_4:
        return True
    names = {name for name, _ in module.named_parameters()} if getattr(module, "is_concatenated", False) else set()
    return names in ({"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"})


class StreamedExperts:
    def __init__(self, name: str, module: Any, weights: Weights, rounding: Callable[[], Rounding]) -> None:
        self._name, self._module, self._weights, self._rounding = name, module, weights, rounding
        self._is_llama = type(module).__name__ == _LLAMA_4
        module.forward = self._preweighted if self._is_llama else self._routed

    def _routed(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        total = torch.zeros_like(hidden_states)
        for number in top_k_index.unique().tolist():
            tokens, slots = torch.where(top_k_index == number)
            output = self._expert(number, hidden_states[tokens]) * top_k_weights[tokens, slots, None]
            total.index_add_(0, tokens, self._rounding().value(output))
        return total

    def _preweighted(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """Llama 4's forward: each expert gets every token times its router weight, which is zero for most."""
        outputs = torch.zeros_like(hidden_states)
        count = self._module.num_experts
        for number, (inputs, output) in enumerate(zip(hidden_states.chunk(count), outputs.chunk(count), strict=True)):
            if (routed := inputs.any(-1)).any():
                output[routed] = self._expert(number, inputs[routed])
        return outputs

    def _expert(self, number: int, inputs: torch.Tensor) -> torch.Tensor:
        module = self._module
        if not hasattr(module, "gate_up_proj"):
            activated = module.act_fn(self._project("up_proj", number, inputs))
        elif self._is_llama:
            gate, up = self._project("gate_up_proj", number, inputs).chunk(2, -1)
            activated = module.act_fn(gate) * up
        else:
            activated = module._apply_gate(self._project("gate_up_proj", number, inputs))
        return self._project("down_proj", number, activated)

    def _project(self, stack: str, number: int, inputs: torch.Tensor) -> torch.Tensor:
        inputs_first = self._is_llama or self._module.is_transposed
        matrices = self._weights.expert(f"{self._name}.{stack}", number, inputs_first=inputs_first)
        return torch.cat([self._rounding().linear(inputs, matrix) for matrix in matrices], -1)
