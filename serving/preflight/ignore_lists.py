"""Explains a layer that is built quantized but stored plain, or the reverse, by the checkpoint's ignore list."""

import re
from difflib import get_close_matches
from fnmatch import fnmatchcase

from serving.messages.dry_load import Problem
from serving.preflight.checkpoint import Checkpoint
from serving.preflight.report import Finding

_LIST_KEYS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
_PLAIN = ("BF16", "F16", "F32")


def explain_by_ignore_list(problem: Problem, checkpoint: Checkpoint, finding: Finding) -> None:
    """Rewrites the finding if the ignore list is its cause."""
    layer, settings = problem.layer, checkpoint.quantization
    if not layer or not settings or problem.kind not in ("shape", "dtype", "not-loaded", "unused-tensor"):
        return
    key = next((key for key in _LIST_KEYS if settings.get(key)), _LIST_KEYS[0])
    listed = settings.get(key)
    patterns = [pattern for pattern in listed if isinstance(pattern, str)] if isinstance(listed, list) else []
    lookup = layer.lookup_name or ""
    stored_as = problem.tensor.rpartition(".")[0] if problem.tensor else None
    weight = checkpoint.tensors.get(f"{stored_as}.weight") or checkpoint.tensors.get(problem.tensor or "")
    covering = next((pattern for pattern in patterns if _matches(pattern, stored_as or lookup)), None)
    looked_up = f"under the name '{lookup}'" if lookup else "with no name"

    if not weight or not stored_as:
        # No tensor was offered to the layer, as with a draft's head. An entry for its neighbours may be meant for it.
        parent = lookup.rpartition(".")[0]
        siblings = [pattern for pattern in patterns if pattern.startswith(f"{parent}.")]
        meant = next((pattern for pattern in siblings if lookup.rpartition(".")[2] in pattern[len(parent) :]), None)
        if not (layer.quantized and meant and not covering):
            return
        covering, cause = meant, f"vLLM builds the layer {looked_up}, which the entry '{meant}' in '{key}' misses"
        remedy = f"Add '{lookup}' to '{key}' in the checkpoint's quantization settings."
    elif layer.quantized and weight.dtype in _PLAIN and f"{stored_as}.weight" == problem.tensor:
        if covering:
            cause = (
                f"The entry '{covering}' in '{key}' covers the tensor, but misses: vLLM builds the layer {looked_up}"
            )
        else:
            covering = next(iter(get_close_matches(stored_as, patterns, n=1)), None)
            nearest = f" (the nearest is '{covering}')" if covering else ""
            cause = f"The tensor is not quantized, but no entry in '{key}' covers it{nearest}"
        entry = lookup if covering and _matches(covering, stored_as) and not layer.is_experts else stored_as
        remedy = f"Add '{entry}' to '{key}' in the checkpoint's quantization settings."
        if not lookup:
            remedy = "No entry can match a layer with no name. This is a fault in vLLM's code for the model."
    elif not layer.quantized and weight.dtype not in _PLAIN:
        if covering:
            cause = f"The tensor is quantized, but the entry '{covering}' in '{key}' has vLLM build a plain layer"
            remedy = f"Remove or narrow '{covering}' in the checkpoint's quantization settings."
        else:
            cause = "The tensor is quantized, but vLLM builds a plain layer"
            remedy = "Make the checkpoint's quantization settings cover this layer, or store it unquantized."
    else:
        return
    finding.kind, finding.pattern, finding.remedy = "ignore-list", covering, remedy
    finding.message = f"{finding.message.rstrip('.')}. {cause}."


def _matches(pattern: str, name: str) -> bool:
    """Wide enough for every exporter's syntax. It only picks the entry to name: the verdict is vLLM's."""
    if pattern.startswith("re:"):
        try:
            return bool(re.match(pattern.removeprefix("re:"), name))
        except re.error:
            return False
    return fnmatchcase(name, pattern) or f".{pattern}." in f".{name}."
