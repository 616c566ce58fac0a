"""Whether pixels that are normalized on the GPU get the values that the image processor would give them."""

import importlib.util
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from serving.in_engine.probes import Finding, absent, check_cases, probe

_HALF = [0.5] * 3
# The image processor's class, and what its file sets.
_FILES = {
    "Gemma-4, nothing set": ("Gemma4ImageProcessor", {}),
    "Gemma-4, only a mean and a deviation": ("Gemma4ImageProcessor", {"image_mean": _HALF, "image_std": _HALF}),
    "Qwen, nothing set": ("Qwen2VLImageProcessor", {}),
    "Qwen, as published": ("Qwen2VLImageProcessor", {"image_mean": _HALF, "image_std": _HALF}),
    "Qwen, switched off": ("Qwen2VLImageProcessor", {"do_rescale": False, "do_normalize": False}),
}


def _fault(class_name: str, settings: dict[str, Any]) -> str | None:
    import transformers
    from vllm.model_executor.layers.fusion.mm_input_norm import _load_norm_params

    file = {"image_processor_type": class_name, **settings}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "preprocessor_config.json").write_text(json.dumps(file))
        found = _load_norm_params(SimpleNamespace(model=folder, revision=None, hf_image_processor_config=file))
        own = getattr(transformers, class_name).from_pretrained(folder)
    white = torch.full((3,), 255.0)
    served = (white * found.rescale_factor - torch.tensor(found.image_mean)) / torch.tensor(found.image_std)
    right = white * own.rescale_factor if own.do_rescale else white
    if own.do_normalize:
        right = (right - torch.tensor(own.image_mean)) / torch.tensor(own.image_std)
    return None if torch.allclose(served, right) else f"a white pixel is {served[0]:.3g}, not {right[0]:.3g}"


@probe("image-scaling-defaults", "Images are not scaled where the processor's file leaves that to its class")
def image_scaling_defaults() -> Finding:
    if not importlib.util.find_spec("vllm.model_executor.layers.fusion.mm_input_norm"):
        return absent("the settings come from the processor itself")
    return check_cases(_fault, _FILES, "pixels are scaled as the processor would scale them")
