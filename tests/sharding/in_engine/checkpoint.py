"""Writes a checkpoint of distinct random values, and reads its tensors by layer. It does not use vLLM."""

import json
import re
import zlib
from collections import defaultdict
from functools import cache

import torch
from safetensors.torch import load_file, save_file

from serving.in_engine.reference.formats import Matrix, _scale, dequantize

WEIGHTS = "model.safetensors"
_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F8_E4M3": torch.float8_e4m3fn}
_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj|up_proj)(?:_(.*))?")
_QUANTIZED_PARTS = re.compile(r"weight(_packed|_shape|_scale(_2|_inv)?|_global_scale)?|input(_global)?_scale")


def write(folder, config, headers):
    """`headers` has the safetensors dtype and the shape of each tensor."""
    tensors = {name: _random_tensor(name, *header) for name, header in headers.items()}
    for name in [name for name in tensors if name.endswith(".weight_shape")]:
        rows, words = tensors[name.replace("_shape", "_packed")].shape
        tensors[name] = torch.tensor([rows, 8 * words])
    # vLLM keeps one FP8 input scale for an expert's gate and up projection, which are calibrated on the same input.
    for name in [name for name in tensors if re.search(r"experts\.\d+\.gate_proj\.input_scale", name)]:
        if tensors[name.replace("input_scale", "weight")].dtype == torch.float8_e4m3fn:
            tensors[name] = tensors[name.replace("gate_proj", "up_proj")].clone()
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / WEIGHTS)
    (folder / "config.json").write_text(json.dumps(config))


def _random_tensor(name, dtype, shape):
    """Return a tensor seeded by its name. Scales also differ by layer, expert, projection and block."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    if "scale" in name.rpartition(".")[2]:
        scales = 16 ** torch.rand(shape, generator=generator)
        return (scales if dtype == "F8_E4M3" or "global" in name else scales / 1024).to(_FLOATS[dtype])
    size = torch.Size(shape).numel()
    bits = torch.empty(-(-size * (4 if "32" in dtype else 2) // 8), dtype=torch.int64)
    bits.random_(-(2**63), None, generator=generator)
    if dtype in ("U8", "I32", "I64"):
        return bits.view(torch.int32 if dtype == "I32" else torch.uint8)[:size].view(shape).clone()
    if dtype == "F8_E4M3":  # from 2 to 30, with either sign
        return (bits.view(torch.uint8)[:size] & 0x9F | 0x40).view(torch.float8_e4m3fn).view(shape)
    # From 1/128 to 2, with either sign.
    return (bits.view(torch.int16)[:size] & ~0x7C00 | 0x3C00).view(torch.bfloat16).view(shape).to(_FLOATS[dtype])


def short_name(name):
    """Return the name without the wrapper modules in which checkpoints and vLLM's models differ."""
    wrappers = "model|language_model|backbone|thinker|first_frame_decoder|mtp_block|routed_experts"
    name = re.sub(rf"(?<![^.])({wrappers})(\.|$)", "", name)
    return name.rstrip(".").replace("embeddings.", "embed_tokens.").replace(".moe.experts", ".experts")


class Checkpoint:
    """`layers` has the tensors of each layer, by short name. Each expert's projections are layers of their own."""

    def __init__(self, folder, *, with_mtp, with_speech):
        self.config = json.loads((folder / "config.json").read_text())
        self.layers = defaultdict(dict)
        unserved = [] if with_mtp else [f"model.layers.{self.config.get('num_hidden_layers')}.", "mtp."]
        unserved += [] if with_speech else ["talker.", "code2wav."]
        for name, tensor in load_file(folder / WEIGHTS).items():
            if name.startswith(tuple(unserved)):
                continue
            for layer, part, value in self._unstacked(short_name(name), tensor):
                assert part not in self.layers[layer], f"Two tensors have the short name {layer}.{part}"
                self.layers[layer][part] = value
        self.layers.default_factory = None
        self.matrix = cache(self._matrix)

    def _unstacked(self, name, tensor):
        if not (stacked := _STACKED.fullmatch(name)):
            yield *name.rpartition(".")[::2], tensor
            return
        experts, stack, part = stacked.groups()
        projections = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
        text = self.config.get("text_config", self.config)
        for number in range(text.get("num_local_experts") or len(tensor)):
            own = tensor[number] if tensor.ndim else tensor
            # Llama 4 stores the inputs first.
            own = own.T if own.ndim == 2 and self.config["model_type"] == "llama4" else own
            for place, projection in enumerate(projections):
                value = own.chunk(len(projections))[place] if own.ndim else own
                yield f"{experts}.{number}.{projection}", part or "weight", value

    def matrix_parts(self, layer):
        return [part for part in self.layers.get(layer, ()) if _QUANTIZED_PARTS.fullmatch(part)]

    def _matrix(self, layer):
        parts = {part.removesuffix("_packed"): self.layers[layer][part] for part in self.matrix_parts(layer)}
        return dequantize(layer, parts) if len(parts) > 1 else Matrix(parts["weight"])

    def scale(self, layer, kind):
        """A layer's `input` or `global` scale, or None."""
        names = ("input_scale", "input_global_scale") if kind == "input" else ("weight_scale_2", "weight_global_scale")
        return _scale(self.layers[layer], *names)

    def in_rotary_order(self, layer, rows):
        """Llama 4 stores the two halves of each rotary pair side by side, and vLLM keeps them half a head apart."""
        if self.config["model_type"] != "llama4" or not re.fullmatch(r"layers.*\.[qk]_proj", layer):
            return rows
        return rows.unflatten(0, (-1, self.config["text_config"]["head_dim"] // 2, 2)).transpose(1, 2).flatten(0, 2)
