"""A real vLLM MoE layer with random checkpoint weights, and its float32 reference."""

import uuid
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.models.llama4 import Llama4MoE
from vllm.utils.torch_utils import set_default_torch_dtype

from serving.in_engine.fake_gpu.layers import expert_layer, load_shard
from serving.in_engine.sweep.checkpoints import FORMATS
from serving.messages.sweep import Case


class SweepLayer:
    """One MoE layer. Create it inside `worker_context`; vLLM selects its kernel at construction."""

    def __init__(self, case: Case, quantization: str | None = None, **options: Any) -> None:
        self.case = case
        self._config = get_current_vllm_config()
        self._config.kernel_config.moe_backend = case.backend
        self._name = f"{uuid.uuid4().hex}.layers.0.mlp.experts"
        self.matrices: list[dict[str, Any]] = []
        llama4 = {
            "top_k": 1,
            "renormalize": False,
            "custom_routing_function": Llama4MoE.custom_routing_function,
            "apply_router_weight_on_input": True,
        }
        self.experts = expert_layer(
            FORMATS[case.format].quantization(case, quantization),
            case.width,
            hidden=case.hidden,
            gated=case.gated,
            num_experts=case.experts,
            prefix=self._name,
            **(llama4 if case.router_weight == "input" else {"top_k": 2}) | options,
        )

    @property
    def kernel_class(self) -> Any:
        return self.experts.quant_method.experts_cls

    def draw_batch(self, tokens: int) -> tuple[Any, Any]:
        """Return random hidden states and router logits. A token's logits never tie, and no router weight is near 1."""
        ranks = torch.rand(tokens, self.case.experts, dtype=torch.float32).argsort(1)
        logits = -ranks / 4 - torch.rand(tokens, 1, dtype=torch.float32)
        return torch.randn(tokens, self.case.hidden).bfloat16(), logits.bfloat16()

    def load(self, batches: list[tuple[Any, Any]]) -> None:
        """Pass random weights through the layer's own loaders, with input scales calibrated on these batches."""
        case, format = self.case, FORMATS[self.case.format]
        shapes = {"w1": (case.width, case.hidden), "w2": (case.hidden, case.width)}
        if case.gated:
            shapes["w3"] = shapes["w1"]
        for expert in range(case.experts):
            self.matrices.append({})
            for shard, (rows, columns) in shapes.items():
                size = (1 + expert / case.experts) / columns**0.5
                # Up is from half to twice the gate. With one FP8 scale for each, vLLM requantizes the smaller.
                if shard == "w3" and case.format == "nvfp4":
                    size *= 2 ** (2 * expert / (case.experts - 1) - 1)
                tensors, self.matrices[expert][shard] = format.draw(case, rows, columns, size)
                for name, tensor in tensors.items():
                    self._load(name, shard, tensor, expert)
        if format.input_range:
            peaks: dict[str, list[Any]] = {shard: [] for shard in shapes}
            for batch in batches:
                self.reference(*batch, peaks)
            for shard, seen in peaks.items():
                for expert in range(case.experts):
                    self._load("input_scale", shard, max(seen) / format.input_range, expert)

    def _load(self, name: str, shard: str, tensor: Any, expert: int) -> None:
        load_shard(self.experts, f"{'w2' if shard == 'w2' else 'w13'}_{name}", shard, tensor, expert)

    def prepare_kernel(self) -> None:
        self.experts.quant_method.process_weights_after_loading(self.experts)

    def forward(self, hidden_states: Any, logits: Any) -> Any:
        """Run the whole layer as a model does: routing, prepare, experts and finalize."""
        context = set_forward_context(None, self._config, num_tokens=len(hidden_states))
        with context, set_default_torch_dtype(torch.float32):
            moe = self._config.compilation_config.static_forward_context[self._name]
            return moe(hidden_states=hidden_states.clone(), router_logits=logits)

    def reference(self, hidden_states: Any, logits: Any, peaks: dict[str, list[Any]] | None = None) -> Any:
        """Compute the expected output in float32. `peaks` collects the largest input of each projection."""
        on_input = self.case.router_weight == "input"
        scores, chosen = logits.float().topk(1 if on_input else 2)
        weights = scores.sigmoid() if on_input else scores.softmax(1)

        def project(expert: int, shard: str, values: Any) -> Any:
            if peaks:
                peaks[shard].append(values.abs().max())
            return values @ self.matrices[expert][shard].T

        result = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            tokens, slots = (chosen == expert).nonzero(as_tuple=True)
            weight = weights[tokens, slots, None]
            values = hidden_states[tokens].float() * (weight if on_input else 1)
            first = project(expert, "w1", values)
            activated = (
                first * first.sigmoid() * project(expert, "w3", values) if self.case.gated else first.relu() ** 2
            )
            result.index_add_(0, tokens, project(expert, "w2", activated) * (1 if on_input else weight))
        return result

    def release(self) -> None:
        """Unregister the layer. vLLM keeps every layer by name, which would keep its weights in memory."""
        compilation = self._config.compilation_config
        del compilation.static_forward_context[self._name]
        compilation.static_all_moe_layers.remove(self._name)


def relative_error(actual: Any, expected: Any) -> float:
    return float((actual.float() - expected).norm() / expected.norm())
