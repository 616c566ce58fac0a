"""Blames the quantization ignore list when vLLM and the checkpoint disagree on whether a layer is quantized."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from fnmatch import fnmatchcase

from serving.messages.dry_load import LayerInfo, Problem
from serving.preflight.checkpoints.reader import Checkpoint
from serving.preflight.checkpoints.stored_layers import (
    ANY,
    StoredLayers,
    differing_prefixes,
    is_within,
    layer_of,
    with_wildcards,
)
from serving.preflight.edits import Edit
from serving.preflight.report import Finding, RootCause

# The config keys that hold each quantization method's ignore list. vLLM uses the first one present.
_KEYS = {
    "awq": ("modules_to_not_convert",),
    "fp8": ("modules_to_not_convert", "ignored_layers"),
    "gptq": ("dynamic",),
}
_OTHER_KEYS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
_TENSOR_KINDS = ("shape", "dtype", "not-loaded", "unused-tensor")
_ROLES = {
    r"(^|\.)lm_head$": "the head",
    r"\.(gate|router(\.\w+)?)$": "the router",
    r"\.experts$": "the experts",
    r"(^|\.)(visual|vision_\w+)(\.|$)": "the vision tower",
}


class _IgnoreList:
    def __init__(self, checkpoint: Checkpoint) -> None:
        settings = checkpoint.quantization
        file, *place = checkpoint.quantization_at or ("config.json",)
        self._method = str(settings.get("quant_method", "modelopt")).lower()
        keys = ("exclude_modules",) if file == "hf_quant_config.json" else _KEYS.get(self._method, _OTHER_KEYS)
        self.key = next((key for key in reversed(keys) if settings.get(key)), keys[0])
        value = settings.get(self.key)
        self.entries = [entry for entry in value if isinstance(entry, str)] if isinstance(value, list | dict) else []
        self._edit = Edit(checkpoint=checkpoint.name, file=file, keys=(*place, self.key))

    def covering(self, layer: str) -> list[str]:
        """Returns the entries that match a layer."""
        names = (layer, f"{layer}.0.down_proj") if layer.endswith(".experts") else (layer,)
        return [entry for entry in self.entries if any(_matches(entry, name) for name in names)]

    def edits_to_add(self, part: str, layers: Iterable[str]) -> list[Edit]:
        """Returns edits that ignore the module `part`. Methods without patterns get each of its `layers` by name."""
        pattern = re.escape(part).replace(re.escape(ANY), r"\d+") + r"(\..*)?$"
        layers = list(layers)
        whole = all(with_wildcards(layer) == with_wildcards(part) for layer in layers) and not part.endswith(".experts")
        if self._method == "gptq":
            return [replace(self._edit, keys=(*self._edit.keys, f"-:{pattern}"), value={})]
        if self._method == "compressed-tensors":
            entries = [part if whole and ANY not in part else f"re:{pattern}"]
        elif self._method.startswith("modelopt"):
            entries = [part if whole or part.endswith(".experts") else f"{part}.*"]
        else:
            entries = layers
        new = tuple(entry for entry in entries if entry not in self.entries)
        return [replace(self._edit, add=new)] if new else []

    def edits_to_remove(self, layers: Iterable[str]) -> list[Edit]:
        """Returns edits that remove the entries matching these layers."""
        entries = tuple(dict.fromkeys(entry for layer in layers for entry in self.covering(layer)))
        return [replace(self._edit, remove=entries)] if entries and self._method != "gptq" else []


def ignore_list_cause(problem: Problem, others: Sequence[Problem], checkpoint: Checkpoint) -> RootCause | None:
    """Returns the ignore list error behind `problem`, if any. Those `others` in the same module are symptoms too."""
    if not checkpoint.quantization:
        return None
    ignore_list, stored = _IgnoreList(checkpoint), checkpoint.layers
    if fused := re.search(r"shards of ([\w.]+\w)", problem.message):
        return _partly_ignored_fused_layer(problem, fused[1], ignore_list, stored)
    if not (built := problem.layer) or problem.kind not in _TENSOR_KINDS:
        return None
    layer = layer_of(problem.tensor or "")
    if layer not in stored.quantized:
        return None if problem.tensor else _unmatched_layer_name(problem, built, ignore_list)
    if built.quantized == stored.quantized[layer]:
        return None
    part = stored.unquantized_parent(layer) if built.quantized else with_wildcards(layer)
    same_module = [other for other in others if other.tensor and is_within(layer_of(other.tensor), part)]
    layer_names = {other.layer.name for other in (problem, *same_module) if other.layer}
    symptoms = [other for other in others if other in same_module or (other.layer and other.layer.name in layer_names)]
    if built.quantized:
        cause = _missing_entry(problem, built, part, ignore_list, stored)
    else:
        cause = _excess_entry(problem, layer, ignore_list, stored)
    cause.symptoms += [other for other in symptoms if other is not problem and other.kind in _TENSOR_KINDS]
    return cause


def explain_by_ignore_list(problem: Problem, checkpoint: Checkpoint, finding: Finding) -> None:
    """Rewrites the finding if the ignore list is its cause."""
    if cause := ignore_list_cause(problem, [], checkpoint):
        finding.kind, finding.pattern, finding.remedy = cause.kind, cause.pattern, cause.remedy
        finding.message = f"{cause.message}\n{problem.message}"


def _missing_entry(
    problem: Problem, built: LayerInfo, part: str, ignore_list: _IgnoreList, stored: StoredLayers
) -> RootCause:
    """The layer is stored unquantized, but vLLM builds it quantized."""
    layer, lookup = layer_of(problem.tensor or ""), built.lookup_name or ""
    layers = stored.linear(stored.select(quantized=False, within=part))
    uncovered = [name for name in layers if not ignore_list.covering(name)]
    edits = ignore_list.edits_to_add(part, uncovered or layers)
    if lookup:
        ours, theirs = differing_prefixes(layer, lookup)
        if ours != theirs and is_within(part, ours or part):
            as_built = [f"{theirs}.{name.removeprefix(ours).lstrip('.')}".strip(".") for name in (part, *layers)]
            edits += ignore_list.edits_to_add(as_built[0], as_built[1:])
        edits += ignore_list.edits_to_add(lookup, [lookup])
    if covering := next(iter(ignore_list.covering(layer)), None):
        looked_up = f"under the name '{lookup}'" if lookup else "with no name, which is a bug in its code"
        entry = f"The entry '{covering}' in '{ignore_list.key}'"
        message = f"{entry} covers the tensor, but misses: vLLM builds the layer {looked_up}."
    else:
        similar = [entry for entry in ignore_list.entries if layer in entry]
        covering = next(iter(similar or get_close_matches(layer, ignore_list.entries, n=1, cutoff=0.7)), None)
        nearest = f" The nearest entry is '{covering}'." if covering else ""
        lacking = f"The ignore list ('{ignore_list.key}') lacks {_with_role(part, problem)}"
        message = f"{lacking}, which the checkpoint stores unquantized.{nearest}"
    export = f"quantize {part} too."
    edits = edits if lookup else []
    return RootCause(
        kind="ignore-list", message=message, symptoms=[problem], export=export, edits=edits, pattern=covering
    )


def _excess_entry(problem: Problem, layer: str, ignore_list: _IgnoreList, stored: StoredLayers) -> RootCause:
    """The layer is stored quantized, but vLLM builds it unquantized."""
    part = with_wildcards(layer)
    covering = next(iter(ignore_list.covering(layer)), None)
    why = f"the entry '{covering}' in '{ignore_list.key}' has vLLM build" if covering else "vLLM builds"
    named = _with_role(layer if covering else part, problem)
    return RootCause(
        kind="ignore-list",
        message=f"The checkpoint has quantized {named}, but {why} it unquantized.",
        symptoms=[problem],
        export=f"leave {part} unquantized, by naming it in the exporter's ignore list.",
        edits=ignore_list.edits_to_remove(stored.select(quantized=True, within=part)),
        pattern=covering,
    )


def _unmatched_layer_name(problem: Problem, built: LayerInfo, ignore_list: _IgnoreList) -> RootCause | None:
    """The layer received no tensor, as with a draft's LM head. A sibling's entry may have been meant for it."""
    lookup = built.lookup_name or ""
    parent, _, last = lookup.rpartition(".")
    intended = next((e for e in ignore_list.entries if e.startswith(f"{parent}.") and last in e[len(parent) :]), None)
    if not built.quantized or not intended or ignore_list.covering(lookup):
        return None
    return RootCause(
        kind="ignore-list",
        message=f"vLLM builds the layer under the name '{lookup}', "
        f"which the entry '{intended}' in '{ignore_list.key}' misses.",
        symptoms=[problem],
        export=f"name {lookup} in the exporter's ignore list.",
        edits=ignore_list.edits_to_add(lookup, [lookup]),
        pattern=intended,
    )


def _partly_ignored_fused_layer(
    problem: Problem, fused: str, ignore_list: _IgnoreList, stored: StoredLayers
) -> RootCause:
    """vLLM fuses several layers into one, and rejects an ignore list that names only some of them."""
    block = re.sub(r".*?(?=\.\d+\.)", "", fused.rpartition(".")[0], count=1)
    parents = (layer.rpartition(".")[0] for layer in stored.quantized)
    parent = with_wildcards(next((name for name in parents if name.endswith(block)), fused))
    unquantized = [
        layer
        for layer in stored.linear(stored.select(quantized=False, within=parent))
        if not ignore_list.covering(layer)
    ]
    edits = ignore_list.edits_to_remove(stored.select(quantized=True, within=parent))
    edits += ignore_list.edits_to_add(stored.unquantized_parent(unquantized[0]), unquantized) if unquantized else []
    # The list may lack a layer that is not stored at all, such as v_proj where Gemma-4 shares K and V.
    edits = edits or ignore_list.edits_to_add(with_wildcards(fused.rpartition(".")[0]), [fused])
    return RootCause(
        kind="ignore-list",
        message=f"The ignore list ('{ignore_list.key}') has only some of the layers that vLLM fuses into {fused}.",
        symptoms=[problem],
        export=f"quantize all of the layers that make up {with_wildcards(fused)}, or none of them.",
        edits=edits,
    )


def _with_role(part: str, problem: Problem) -> str:
    role = next((role for pattern, role in _ROLES.items() if re.search(pattern, part)), None)
    role = "the draft" if problem.in_draft else role
    return f"{role} ({part})" if role else part


def _matches(pattern: str, name: str) -> bool:
    """Matches an entry in any exporter's syntax. It only picks the entry to report: vLLM decides the verdict."""
    if pattern.startswith(("re:", "-:")):
        try:
            return bool(re.match(pattern.partition(":")[2], name))
        except re.error:
            return False
    return fnmatchcase(name, pattern) or f".{pattern}." in f".{name}."
