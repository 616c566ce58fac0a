"""Whether normalizing pixels on the GPU gives the same values as the image processor."""

import importlib.util
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from serving.in_engine.probes import ProbeFinding, absent, check_cases, probe

_HALF = [0.5] * 3
# The image processor's class, and the settings in its preprocessor_config.json.
_PROCESSOR_CONFIGS = {
    "Gemma-4, nothing set": ("Gemma4ImageProcessor", {}),
    "Gemma-4, only a mean and a std": ("Gemma4ImageProcessor", {"image_mean": _HALF, "image_std": _HALF}),
    "Qwen, nothing set": ("Qwen2VLImageProcessor", {}),
    "Qwen, as published": ("Qwen2VLImageProcessor", {"image_mean": _HALF, "image_std": _HALF}),
    "Qwen, switched off": ("Qwen2VLImageProcessor", {"do_rescale": False, "do_normalize": False}),
}


def _check_scaling(class_name: str, settings: dict[str, Any]) -> str | None:
    import transformers
    from vllm.model_executor.layers.fusion.mm_input_norm import _load_norm_params

    file = {"image_processor_type": class_name, **settings}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "preprocessor_config.json").write_text(json.dumps(file))
        params = _load_norm_params(SimpleNamespace(model=folder, revision=None, hf_image_processor_config=file))
        processor = getattr(transformers, class_name).from_pretrained(folder)
    white = torch.full((3,), 255.0)
    served = (white * params.rescale_factor - torch.tensor(params.image_mean)) / torch.tensor(params.image_std)
    expected = white * processor.rescale_factor if processor.do_rescale else white
    if processor.do_normalize:
        expected = (expected - torch.tensor(processor.image_mean)) / torch.tensor(processor.image_std)
    return None if torch.allclose(served, expected) else f"a white pixel is {served[0]:.3g}, not {expected[0]:.3g}"


@probe("image-scaling-defaults", "Pixels are not rescaled if the processor config relies on its class defaults")
def image_scaling_defaults() -> ProbeFinding:
    if not importlib.util.find_spec("vllm.model_executor.layers.fusion.mm_input_norm"):
        return absent("the settings come from the processor itself")
    return check_cases(_check_scaling, _PROCESSOR_CONFIGS, "pixels are scaled as the processor would scale them")
