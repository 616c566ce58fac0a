"""Runs a small checkpoint, encoders included, as a float32 Transformers model on the CPU."""

from dataclasses import dataclass

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from serving.in_engine.reference.model_builder import (
    build_meta_model,
    decoder_layers,
    find_shards,
    read_config,
    tensor_renamer,
)
from serving.in_engine.reference.weights import Weights
from tests.gpu.small_decoders import kv_scales

_SDPA = ALL_ATTENTION_FUNCTIONS["sdpa"]
_LOGITS_CHUNK_SIZE = 256
# The attention kernels multiply probabilities by this before they round them to FP8.
_FP8_PROBABILITY_SCALE = 256


def in_fp8(tensor, scale=1.0):
    return (tensor / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


@dataclass(frozen=True)
class Scores:
    """For each token after the first: its log-probability, and the likeliest token's."""

    given: torch.Tensor
    best: torch.Tensor
    layer_inputs: list


def _read(weights, name, shape):
    if ".experts." in name and len(shape) == 3:
        experts = (weights.expert(name, number, inputs_first=False) for number in range(shape[0]))
        return torch.stack([torch.cat([matrix.values for matrix in matrices]) for matrices in experts])
    return weights.matrix(name).values.view(shape)


class Float32Model:
    def __init__(self, folder):
        whole = build_meta_model(read_config(folder), "cpu")
        weights, tied = (
            Weights(find_shards(folder), tensor_renamer(whole), "cpu"),
            whole.get_expanded_tied_weights_keys(True),
        )
        tensors = {name: _read(weights, tied.get(name, name), t.shape) for name, t in whole.state_dict().items()}
        whole.load_state_dict(tensors, assign=True)
        self.model = getattr(whole, "thinker", whole)
        self.decoder, self._layers = decoder_layers(self.model)
        self.head = lambda hidden: hidden @ self.model.lm_head.weight.T
        self.cache_gains = (1, 1)
        """Factors on the keys and values read from the KV cache, to simulate a wrong scale."""
        self._rounds = self._fp8_cache = False
        ALL_ATTENTION_FUNCTIONS["sdpa"] = self._attend

    def simulate_rounding(self, fp8_cache):
        """From now on, weights and each module's output are BF16. With an FP8 cache, attention's operands are FP8."""
        self._rounds, self._fp8_cache = True, fp8_cache
        for parameter in self.model.parameters():
            parameter.copy_(self._rounded(parameter))
        for module in self.model.modules():
            module.register_forward_hook(lambda _module, _inputs, output: self._rounded(output))

    def _rounded(self, value):
        if type(value) is tuple:
            return tuple(map(self._rounded, value))
        is_float32 = isinstance(value, torch.Tensor) and value.dtype == torch.float32
        return value.bfloat16().float() if self._rounds and is_float32 else value

    def _attend(self, module, query, key, value, attention_mask, **options):
        (query, key, value), mask = self._rounded((query, key, value)), attention_mask
        if not any(module is layer.self_attn for layer in self._layers):
            return _SDPA(module, query, key, value, mask, **options)
        if not self._fp8_cache:
            return _SDPA(module, query, key * self.cache_gains[0], value * self.cache_gains[1], mask, **options)
        key, value = (
            in_fp8(each, scale).repeat_interleave(module.num_key_value_groups, 1)
            for each, scale in zip((key, value), kv_scales(module.layer_idx), strict=True)
        )
        scores = in_fp8(query) @ key.mT * options["scaling"]
        scores.masked_fill_(~(torch.ones(scores.shape[2:], dtype=bool).tril() if mask is None else mask), -torch.inf)
        probs = (scores - scores.amax(-1, keepdim=True)).exp_()
        output = in_fp8(probs, 1 / _FP8_PROBABILITY_SCALE) @ value / probs.sum(-1, keepdim=True)
        return self._rounded(output.transpose(1, 2)), None

    def score(self, tokens, **inputs):
        ids, seen = torch.tensor([tokens]), []

        def keep(module, arguments):
            seen.append(arguments[0][0].clone())
            # All the logits at once would take gigabytes.
            return arguments[0][:, :1] if module is self.model.lm_head else None

        hooks = [module.register_forward_pre_hook(keep) for module in (*self._layers, self.model.lm_head)]
        inputs = {name: each if name == "position_ids" else self._rounded(each) for name, each in inputs.items()}
        self.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **inputs)
        for hook in hooks:
            hook.remove()
        *layer_inputs, hidden = seen
        given, best = [], []
        for chunk, targets in zip(*(t.split(_LOGITS_CHUNK_SIZE) for t in (hidden[:-1], ids[0, 1:])), strict=True):
            logprobs = self._logits(chunk).log_softmax(-1)
            given.append(logprobs.gather(1, targets[:, None])[:, 0])
            best.append(logprobs.amax(-1))
        return Scores(torch.cat(given), torch.cat(best), layer_inputs)

    def _logits(self, hidden):
        logits = self._rounded(self.head(hidden))
        if cap := getattr(self.decoder.config, "final_logit_softcapping", None):
            return self._rounded(self._rounded(self._rounded(logits / cap).tanh()) * cap)
        return logits
