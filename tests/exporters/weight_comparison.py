"""Compares a checkpoint, as the reference model reads it, with its BF16 source. Needs the exporters' interpreter."""

import torch

from serving.in_engine.reference import CheckpointError
from serving.in_engine.reference.model_builder import build_meta_model, find_shards, read_config, tensor_renamer
from serving.in_engine.reference.weights import Weights


def matrices_of(folder):
    """Every parameter of the model as a list of matrices: one, or for experts each projection of each."""
    model = build_meta_model(read_config(folder), "cpu")
    weights, found = Weights(find_shards(folder), tensor_renamer(model), "cpu"), {}
    for name, parameter in model.named_parameters():
        if name.rpartition(".")[0].endswith(".experts"):
            inputs_first = "feed_forward" in name
            each = (weights.expert(name, number, inputs_first=inputs_first) for number in range(len(parameter)))
            found[name] = [matrix for expert in each for matrix in expert]
        elif name in weights:
            found[name] = [weights.matrix(name)]
    return found


def compare(folder, source):
    """`source` is what `matrices_of` gives for the BF16 checkpoint."""
    try:
        read, errors = matrices_of(folder), {}
    except CheckpointError as error:
        return {"error": str(error)}
    for name, matrices in source.items():
        got, want = (torch.cat([matrix.values.flatten() for matrix in each]) for each in (read[name], matrices))
        if not torch.equal(got, want):
            errors[name] = float((got - want).norm() / want.norm())
    scales = [matrix.input_scale for matrices in read.values() for matrix in matrices if matrix.input_scale]
    return {"errors": errors, "input_scales": sorted(set(scales))}
