"""Prints the tensors that Transformers would save for each config on stdin. Needs an engine's interpreter."""

import json
import sys

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

DTYPES = {torch.bfloat16: "BF16", torch.float32: "F32"}


def saved_tensors(settings):
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    with torch.device("meta"):
        model = getattr(transformers, settings["architectures"][0])._from_config(config, dtype=torch.bfloat16)
    tied = model.get_expanded_tied_weights_keys(all_submodels=True)
    state = {name: tensor for name, tensor in model.state_dict().items() if name not in tied}
    return {name: (DTYPES[t.dtype], list(t.shape)) for name, t in revert_weight_conversion(model, state).items()}


if __name__ == "__main__":
    print(json.dumps([saved_tensors(settings) for settings in json.load(sys.stdin)]))
