"""Compares the ranks' weights with the checkpoint.

Concatenated in rank order, the shards must equal the checkpoint's tensor exactly.
"""

import itertools
import re
from collections import Counter, defaultdict

import torch
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, ReplicatedLinear, RowParallelLinear
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2, Mixer2RMSNormGated
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from tests.sharding.in_engine import experts, ranks
from tests.sharding.in_engine.checkpoint import short_name

_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "wk_weights_proj": ("wk", "weights_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
# Tensors of a router that vLLM keeps in another module, with the substitution that gives the router's name.
_ROUTER_PARTS = {"e_score_correction_bias": (r"experts\.router$", "gate"), "per_expert_scale": ("moe$", "router")}
# Some backends round FP8 weights again, to other scales. Anything else is at most rounded to BF16.
_FP8_ROUNDING, _BF16_ROUNDING = 0.075, 2**-7


class Comparison:
    """Give `add` each rank's models, in order. `finish` returns the errors."""

    def __init__(self, checkpoints):
        self._checkpoints = checkpoints
        self._errors, self._seen = [], set()
        self._channels, self._kv_scales, self._dispatch_scales = Counter(), {}, {}
        self.backends = defaultdict(set)

    def add(self, model, folder, rank, tensor_parallel_size):
        self._size = tensor_parallel_size
        self._rank, self._shard, self._checkpoint = rank, rank % self._size, self._checkpoints[folder]
        for name, module in model.named_modules():
            name = short_name(name)
            if isinstance(module, RoutedExperts):
                self._experts(name, module)
            elif isinstance(module, LinearBase):
                self._linear(name, module)
            elif isinstance(module, VocabParallelEmbedding):
                self._vocabulary(name, module)
            elif isinstance(module, Attention | MLAAttention):
                self._attention(name, module)
            else:
                self._other(name, module)

    def finish(self):
        for (checkpoint, expert), count in self._channels.items():
            if count != (width := len(checkpoint.matrix(f"{expert}.up_proj").values)):
                self._errors.append(f"{expert}: the ranks hold {count} of its {width} channels")
        for checkpoint in self._checkpoints.values():
            for layer, parts in checkpoint.layers.items():
                self._errors += [
                    f"{layer}.{part}: no rank holds it" for part in parts if (checkpoint, layer, part) not in self._seen
                ]
        return self._errors

    def _error(self, name, what):
        self._errors.append(f"{name} on rank {self._rank}: {what}")

    def _expect_equal(self, name, actual, expected, tolerance=0.0):
        if actual.shape != expected.shape:
            self._error(name, f"has the shape {list(actual.shape)}, not {list(expected.shape)}")
        elif not (actual.dtype == expected.dtype and torch.equal(actual, expected)):
            expected = expected.float()
            right = (actual.float() - expected).abs_() <= expected.abs().mul_(tolerance)
            if not right.all():
                self._error(name, f"{1 - right.float().mean():.1%} of the values are wrong")

    def _tensor(self, layer, part):
        self._seen.add((self._checkpoint, layer, part))
        return self._checkpoint.layers[layer][part]

    def _matrix(self, layer):
        """Return a layer's matrix, and the relative error that rounding may add to it."""
        dtypes = {part: self._tensor(layer, part).dtype for part in self._checkpoint.matrix_parts(layer)}
        tolerance = _FP8_ROUNDING if dtypes.get("weight") == torch.float8_e4m3fn else _BF16_ROUNDING * (len(dtypes) > 1)
        return self._checkpoint.matrix(layer), tolerance

    def _shard_of(self, whole, parts, axis=0):
        """Return this rank's shard. With fewer parts than ranks, as for GQA's KV heads, adjacent ranks share one."""
        return whole.tensor_split(parts, axis)[self._shard * parts // self._size]

    def _record_backend(self, layer):
        reader = ranks.reader_of(layer)
        self.backends["processed" if reader.has_reader(layer) else "as loaded"].add(reader.backend(layer))

    def _sources(self, name):
        """The checkpoint's layers that make up a linear layer."""
        parent, _, last = name.rpartition(".")
        if name in self._checkpoint.layers:
            return [name]
        sources = [f"{parent}.{part}" for part in _FUSED[last]]
        if last == "qkv_proj" and not self._checkpoint.matrix_parts(sources[2]):
            sources[2] = sources[1]  # Gemma-4's full attention
        return sources

    def _linear(self, name, layer):
        self._record_backend(layer)
        actual, sources = ranks.read(layer), self._sources(name)
        matrices, tolerances = zip(*map(self._matrix, sources), strict=True)
        full_tensors = [
            self._checkpoint.in_rotary_order(source, matrix.values)
            for source, matrix in zip(sources, matrices, strict=True)
        ]
        expected = self._linear_shard(layer, full_tensors)
        if actual.values.ndim == 2:
            rows, columns = expected.shape
            if not (actual.values[rows:].isfinite().all() and actual.values[:, columns:].isfinite().all()):
                self._error(name, "its padding is not initialized")
            values = actual.values[:rows, :columns]
        else:
            values = actual.values
        self._expect_equal(name, values, expected, max(tolerances))
        if actual.input_scale is not None:
            self._input_scale(name, actual.input_scale, *[max(matrix.input_scale for matrix in matrices)] * 2)
        if getattr(layer, "e_score_correction_bias", None) is not None:
            self._expect_equal(name, layer.e_score_correction_bias.data, self._tensor(name, "e_score_correction_bias"))
        if layer.bias is not None:
            biases = [self._tensor(source, "bias") for source in sources]
            expected = biases[0] if isinstance(layer, RowParallelLinear) else self._linear_shard(layer, biases)
            self._expect_equal(f"{name}.bias", layer.bias.data, expected)

    def _linear_shard(self, layer, full_tensors):
        parts = 1 if isinstance(layer, ReplicatedLinear) else layer.tp_size
        if isinstance(layer, RowParallelLinear):
            return self._shard_of(*full_tensors, parts, axis=1)
        if layer.prefix.endswith(("linear_attn.in_proj_qkvz", "linear_attn.conv1d")):
            text = self._checkpoint.config["text_config"]
            keys, values = (text[f"linear_num_{x}_heads"] * text[f"linear_{x}_head_dim"] for x in ("key", "value"))
            full_tensors = [*full_tensors[0].split([keys, keys, values]), *full_tensors[1:]]
        elif len(full_tensors) == 1 and parts > 1:
            full_tensors = full_tensors[0].split(getattr(layer, "output_sizes", len(full_tensors[0])))
        kv_parts = min(parts, getattr(layer, "total_num_kv_heads", parts))
        return torch.cat(
            [self._shard_of(whole, kv_parts if place else parts) for place, whole in enumerate(full_tensors)]
        )

    def _input_scale(self, name, actual, minimum, maximum):
        """A smaller scale clips the activations. A larger one than any in the layer wastes their precision."""
        if not minimum * 0.999 <= actual <= maximum * 1.001:
            self._error(name, f"its input scale is {actual:.3g}, outside {minimum:.3g} to {maximum:.3g}")

    def _experts(self, name, layer):
        self._record_backend(layer)
        actual = ranks.read(layer)
        places = range(layer.global_num_experts) if layer.expert_map is None else layer.expert_map.tolist()
        every = [f"{name}.{number}" for number in range(layer.global_num_experts)]
        for expert, place in zip(every, places, strict=False):
            if place >= 0:
                self._expert(expert, actual[place], every)
        if actual[0].input_scale is not None and experts.receives_quantized_inputs(layer):
            agreed = self._dispatch_scales.setdefault((self._checkpoint, name), actual[0].input_scale)
            self._input_scale(f"{name}, whose inputs other ranks quantize,", actual[0].input_scale, agreed, agreed)

    def _expert(self, name, actual, every):
        """This rank's channels follow those of the ranks before it. A channel of padding adds nothing to the output."""
        if not all(matrix is None or matrix.isfinite().all() for matrix in (actual.gate, actual.up, actual.down)):
            self._error(name, "some of its values or its padding are not initialized")
        live = actual.up.any(1) & actual.down.any(0)[: len(actual.up)]
        start = self._channels[self._checkpoint, name]
        own = slice(start, start + int(live.sum()))
        self._channels[self._checkpoint, name] = own.stop
        (up, tolerance), (down, _) = self._matrix(f"{name}.up_proj"), self._matrix(f"{name}.down_proj")
        hidden = len(down.values)
        # The output is linear in a gated up projection, so Patchbay moves a factor of it into the down projection.
        factor = 1.0
        if actual.gate is not None:
            gate, _ = self._matrix(f"{name}.gate_proj")
            self._expect_equal(f"{name}.gate_proj", actual.gate[live, :hidden], gate.values[own], tolerance)
            if gate.global_scale and live.any():
                seen = actual.up[live, :hidden].norm() / up.values[own].norm()
                factor = min(1.0, gate.global_scale / up.global_scale, key=lambda each: abs(seen - each))
        self._expect_equal(f"{name}.up_proj", actual.up[live, :hidden], _times(up.values[own], factor), tolerance)
        self._expect_equal(
            f"{name}.down_proj",
            actual.down[:hidden, : len(live)][:, live],
            _times(down.values[:, own], 1 / factor),
            tolerance,
        )
        if actual.input_scale is not None:
            first = ["up_proj"] if actual.gate is None else ["gate_proj", "up_proj"]
            scales = {each: max(self._checkpoint.scale(f"{each}.{part}", "input") for part in first) for each in every}
            self._input_scale(f"{name}.up_proj", actual.input_scale, scales[name], max(scales.values()))
            maximum = max(
                self._checkpoint.scale(f"{each}.down_proj", "input") * self._largest_factor(each) for each in every
            )
            self._input_scale(f"{name}.down_proj", actual.down_input_scale, down.input_scale * factor, maximum)

    def _largest_factor(self, expert):
        if f"{expert}.gate_proj" not in self._checkpoint.layers:
            return 1
        gate, up = (self._checkpoint.scale(f"{expert}.{part}_proj", "global") for part in ("gate", "up"))
        return max(1, gate / up) if gate else 1

    def _vocabulary(self, name, layer):
        """The vocabulary is padded to a multiple of 64 before it is split."""
        checkpoint = self._checkpoint
        if name.endswith("shared_head.head"):
            name = "lm_head"
        if name == "lm_head" and name not in checkpoint.layers:
            name = "embed_tokens"
        if name == "embed_tokens" and layer.embedding_dim != checkpoint.layers[name]["weight"].shape[1]:
            self._checkpoint = next(iter(self._checkpoints.values()))  # Gemma-4's draft has the target's
        matrix, tolerance = self._matrix(name)
        whole = torch.nn.functional.pad(matrix.values, (0, 0, 0, -len(matrix.values) % 64))
        expected, actual = self._shard_of(whole, layer.tp_size), layer.weight.data
        if actual.dtype == torch.float8_e4m3fn:
            tolerance = _FP8_ROUNDING  # a draft's head may be quantized after loading
        if tolerance:
            self._record_backend(layer)
            actual = ranks.read(layer).values[: len(expected)]
        self._expect_equal(name, actual, expected, tolerance)
        self._checkpoint = checkpoint

    def _attention(self, name, layer):
        parent = name.removesuffix(".mla_attn").removesuffix(".mla_attn").removesuffix(".attn")
        for part, owner in itertools.product(("k_scale", "v_scale"), ("", ".k_proj", ".v_proj")):
            if part in self._checkpoint.layers.get(parent + owner, ()):
                self._kv_scale(parent + owner, part, layer)
        self._kv_scales[layer.layer_name] = own = torch.cat([layer._k_scale.flatten(), layer._v_scale.flatten()])
        if writer := getattr(layer, "kv_sharing_target_layer_name", None):
            self._expect_equal(f"{parent}'s scales for the KV cache of {writer}", own, self._kv_scales[writer])
        if isinstance(layer, MLAAttention):
            matrix, tolerance = self._matrix(f"{parent}.kv_b_proj")
            actual = torch.cat([layer.W_UK_T, layer.W_UV.transpose(1, 2)], 1).flatten(0, 1)
            self._expect_equal(
                f"{parent}.W_UK_T and W_UV", actual, self._shard_of(matrix.values, self._size), tolerance
            )

    def _kv_scale(self, name, part, layer):
        expected = self._tensor(name, part)
        # vLLM warns that it drops GLM's scales, and then both writes and reads the cache with 1.
        if isinstance(layer, MLAAttention) or not layer.kv_cache_dtype.startswith("fp8"):
            expected = torch.ones(()) if layer._k_scale_float == 1 else expected
        for actual in (getattr(layer, f"_{part}").reshape(()), torch.tensor(getattr(layer, f"_{part}_float"))):
            self._expect_equal(f"{name}.{part}", actual, expected, _BF16_ROUNDING)

    def _other(self, name, module):
        """Check any other module. Its tensors are replicated, except that Mamba's and DeltaNet's heads are sharded."""
        stored = self._checkpoint.layers.get(name, {})
        buffers = [(part, buffer) for part, buffer in module.named_buffers(recurse=False) if part in stored]
        for part, actual in [*module.named_parameters(recurse=False), *buffers]:
            if isinstance(module, MambaMixer2) and part == "A":
                expected = -self._tensor(name, "A_log").float().exp()
            elif part in stored:
                expected = self._tensor(name, part)
            elif name.rpartition(".")[2] in _FUSED:
                expected = torch.cat([self._tensor(source, part) for source in self._sources(name)])
            elif part in _ROUTER_PARTS:
                expected = self._tensor(re.sub(*_ROUTER_PARTS[part], name), part)
            else:
                self._error(f"{name}.{part}", "the checkpoint has no such tensor")
                continue
            by_head = isinstance(module, MambaMixer2 | Mixer2RMSNormGated) or name.endswith(".linear_attn")
            parts = self._size if by_head else 1
            self._expect_equal(
                f"{name}.{part}", actual.data, self._shard_of(expected, parts) if parts > 1 else expected
            )


def _times(values, factor):
    return values if factor == 1 else values * factor
