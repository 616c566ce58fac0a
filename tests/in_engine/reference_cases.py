"""Runs in an engine's interpreter: compares the streamed model with Transformers' full model, and prints the errors."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from serving.in_engine.reference import CheckpointError
from serving.in_engine.reference.model_builder import find_shards, read_config
from serving.in_engine.reference.rounding import Rounding
from serving.in_engine.reference.streamed_model import ForwardPass, StreamedModel
from serving.in_engine.reference.weights import Weights
from testkit.checkpoints import random_weights
from testkit.checkpoints.formats import QWEN36_FP8, QWEN36_NVFP4


def modelopt_w4a16(weight):
    stored, dequantized = random_weights.modelopt_nvfp4(weight)
    return {name: tensor for name, tensor in stored.items() if name != "input_scale"}, dequantized


PROJECTIONS = r"_proj(\.weight)?$"
CASES = {
    "gemma-bf16": (random_weights.gemma,),
    "gemma-nvfp4": (random_weights.gemma, random_weights.modelopt_nvfp4),
    "gemma-w4a16": (random_weights.gemma, modelopt_w4a16),
    "llama-bf16": (random_weights.llama,),
    "llama-nvfp4": (random_weights.llama, random_weights.modelopt_nvfp4, r"feed_forward.*_proj"),
    "llama-fp8": (random_weights.llama, random_weights.modelopt_fp8, r"feed_forward.*_proj"),
    "llama-int4": (random_weights.llama, random_weights.compressed_int4, r"feed_forward.*_proj"),
    "glm-block-fp8": (random_weights.glm, random_weights.block_fp8, r"(?<!weights)_proj"),
    "glm-bf16": (random_weights.glm,),
    # It attends to every token, so that the indexer's noise does not hide that of the experts.
    "glm-nvfp4": (
        lambda: random_weights.glm() | {"index_topk": 4 * random_weights.WINDOW},
        random_weights.compressed_nvfp4,
    ),
    "nemotron-nvfp4": (random_weights.nemotron, random_weights.modelopt_nvfp4, PROJECTIONS),
    "nemotron-fp8": (random_weights.nemotron, random_weights.compressed_fp8, PROJECTIONS),
    "omni-nvfp4": (random_weights.qwen3_omni, random_weights.modelopt_nvfp4, r"^thinker\.model.*_proj"),
    "qwen36-mixed": (random_weights.qwen36, random_weights.qwen36_mixed, f"{QWEN36_FP8}|{QWEN36_NVFP4}"),
}
ROUNDINGS = {
    "exact": Rounding(),
    "cpu": Rounding(torch.bfloat16),
    "hopper": Rounding(torch.bfloat16, 90),
    "hopper, FP8 prefill": Rounding(torch.bfloat16, 90, fp8_prefill=True),
    "fp8-cache": Rounding(torch.bfloat16, 0, fp8_cache=True),
    "blackwell": Rounding(torch.bfloat16, 100, fp8_prefill=True),
}
IDS = torch.randint(
    random_weights.VOCABULARY, (2, 3 * random_weights.WINDOW), generator=torch.Generator().manual_seed(0)
)
POSITIONS = torch.arange(IDS.numel()).view(IDS.shape)[:, :-1].flatten()


def streamed(folder):
    model = StreamedModel(read_config(folder), find_shards(folder), "cpu")
    passes = {name: ForwardPass(IDS, rounding) for name, rounding in ROUNDINGS.items()}
    for number in range(model.depth):
        model.advance(list(passes.values()), number)
    return {name: torch.tensor(model.scores(each, POSITIONS)[0]) for name, each in passes.items()}


def errors(folder, settings, *storage):
    whole = random_weights.write(folder, settings(), *storage)
    logprobs = getattr(whole, "thinker", whole)(input_ids=IDS).logits[:, :-1].log_softmax(-1)
    expected = logprobs.gather(2, IDS[:, 1:, None]).flatten()
    found = {name: float((got - expected).abs().mean()) for name, got in streamed(folder).items()}
    has_nvfp4 = Weights(find_shards(folder), str, "cpu").has_nvfp4()
    return found | {"has_nvfp4": has_nvfp4, "peak": float(logprobs.max(-1).values.exp().mean())}


def rejection(folder, change):
    file = folder / "model.safetensors"
    original, tensors = file.read_bytes(), {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(tensors, "language_model.model.layers.0.feed_forward.shared_expert.up_proj")
    save_file(tensors, file)
    try:
        streamed(folder)
    except CheckpointError as error:
        return str(error)
    finally:
        file.write_bytes(original)


CORRUPTIONS = {
    "zero point": lambda tensors, layer: tensors.update({f"{layer}.weight_zero_point": torch.zeros(1)}),
    "no scale": lambda tensors, layer: tensors.pop(f"{layer}.weight_scale"),
    "no weight": lambda tensors, layer: tensors.pop(f"{layer}.weight_packed"),
    "eight bits": lambda tensors, layer: tensors.update(
        {f"{layer}.weight_packed": tensors[f"{layer}.weight_packed"].repeat(1, 2)}
    ),
}

if __name__ == "__main__":
    root = Path(sys.argv[1])
    with torch.no_grad():
        found = {name: errors(root / name, *case) for name, case in CASES.items()}
        found |= {name: rejection(root / "llama-int4", change) for name, change in CORRUPTIONS.items()}
    print(json.dumps(found | {"vllm": [name for name in sys.modules if name.startswith("vllm")]}))
