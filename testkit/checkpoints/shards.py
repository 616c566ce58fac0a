"""Writes checkpoints that have real headers and sizes but no weights: the shards are sparse files."""

import json
import math
from itertools import islice

BYTES = {"BF16": 2, "F16": 2, "F32": 4, "F8_E4M3": 1, "F8_E8M0": 1, "U8": 1, "I8": 1, "I32": 4, "I64": 8}
TENSORS_PER_SHARD = 4000


def size_of(tensors):
    """`tensors` maps each name to its safetensors dtype and its shape."""
    return sum(BYTES[dtype] * math.prod(shape) for dtype, shape in tensors.values())


def write_shard(path, tensors):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + BYTES[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def write_checkpoint(folder, config, tensors, tensors_per_shard=TENSORS_PER_SHARD):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    count = math.ceil(len(tensors) / tensors_per_shard)
    remaining, weight_map = iter(tensors.items()), {}
    for number in range(1, count + 1):
        name = f"model-{number:05}-of-{count:05}.safetensors"
        shard = dict(islice(remaining, tensors_per_shard))
        write_shard(folder / name, shard)
        weight_map |= dict.fromkeys(shard, name)
    index = {"metadata": {"total_size": size_of(tensors)}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder
