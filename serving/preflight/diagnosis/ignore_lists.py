"""Explains a layer that is built quantized but stored plain, or the reverse, by the checkpoint's ignore list."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from fnmatch import fnmatchcase

from serving.messages.dry_load import LayerInfo, Problem
from serving.preflight.cause import Cause
from serving.preflight.checkpoints.reader import Checkpoint
from serving.preflight.checkpoints.stored_layers import (
    ANY,
    StoredLayers,
    differing_heads,
    in_any_block,
    is_in,
    layer_of,
)
from serving.preflight.edits import Edit
from serving.preflight.report import Finding

# Where vLLM reads each method's list. It takes the first that is there.
_KEYS = {
    "awq": ("modules_to_not_convert",),
    "fp8": ("modules_to_not_convert", "ignored_layers"),
    "gptq": ("dynamic",),
}
_OTHER_KEYS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
_ABOUT_A_TENSOR = ("shape", "dtype", "not-loaded", "unused-tensor")
_PARTS = {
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
        listed = settings.get(self.key)
        self.entries = [entry for entry in listed if isinstance(entry, str)] if isinstance(listed, list | dict) else []
        self._edit = Edit(checkpoint=checkpoint.name, file=file, keys=(*place, self.key))

    def covering(self, layer: str) -> list[str]:
        names = (layer, f"{layer}.0.down_proj") if layer.endswith(".experts") else (layer,)
        return [entry for entry in self.entries if any(_matches(entry, name) for name in names)]

    def adding(self, part: str, layers: Iterable[str]) -> list[Edit]:
        """`part` holds the `layers`, which are named one by one where the method has no patterns."""
        pattern = re.escape(part).replace(re.escape(ANY), r"\d+") + r"(\..*)?$"
        layers = list(layers)
        whole = all(in_any_block(layer) == in_any_block(part) for layer in layers) and not part.endswith(".experts")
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

    def removing(self, layers: Iterable[str]) -> list[Edit]:
        entries = tuple(dict.fromkeys(entry for layer in layers for entry in self.covering(layer)))
        return [replace(self._edit, remove=entries)] if entries and self._method != "gptq" else []


def ignore_list_cause(problem: Problem, others: Sequence[Problem], checkpoint: Checkpoint) -> Cause | None:
    """Its symptoms are the problem, and those of `others` that lie in the same part of the model."""
    if not checkpoint.quantization:
        return None
    listed, stored = _IgnoreList(checkpoint), checkpoint.layers
    if fused := re.search(r"shards of ([\w.]+\w)", problem.message):
        return _fused_in_part(problem, fused[1], listed, stored)
    if not (built := problem.layer) or problem.kind not in _ABOUT_A_TENSOR:
        return None
    layer = layer_of(problem.tensor or "")
    if layer not in stored.quantized:
        return None if problem.tensor else _never_offered(problem, built, listed)
    if built.quantized == stored.quantized[layer]:
        return None
    part = stored.plain_part(layer) if built.quantized else in_any_block(layer)
    near = [other for other in others if other.tensor and is_in(layer_of(other.tensor), part)]
    places = {other.layer.name for other in (problem, *near) if other.layer}
    symptoms = [other for other in others if other in near or (other.layer and other.layer.name in places)]
    if built.quantized:
        cause = _lacking(problem, built, part, listed, stored)
    else:
        cause = _covering_too_much(problem, layer, listed, stored)
    cause.symptoms += [other for other in symptoms if other is not problem and other.kind in _ABOUT_A_TENSOR]
    return cause


def explain_by_ignore_list(problem: Problem, checkpoint: Checkpoint, finding: Finding) -> None:
    """Rewrites the finding if the ignore list is its cause."""
    if cause := ignore_list_cause(problem, [], checkpoint):
        finding.kind, finding.pattern, finding.remedy = cause.kind, cause.pattern, cause.remedy
        finding.message = f"{cause.message}\n{problem.message}"


def _lacking(problem: Problem, built: LayerInfo, part: str, listed: _IgnoreList, stored: StoredLayers) -> Cause:
    layer, lookup = layer_of(problem.tensor or ""), built.lookup_name or ""
    layers = stored.linear(stored.those(quantized=False, within=part))
    uncovered = [name for name in layers if not listed.covering(name)]
    edits = listed.adding(part, uncovered or layers)
    if lookup:
        ours, theirs = differing_heads(layer, lookup)
        if ours != theirs and is_in(part, ours or part):
            as_built = [f"{theirs}.{name.removeprefix(ours).lstrip('.')}".strip(".") for name in (part, *layers)]
            edits += listed.adding(as_built[0], as_built[1:])
        edits += listed.adding(lookup, [lookup])
    if covering := next(iter(listed.covering(layer)), None):
        looked_up = f"under the name '{lookup}'" if lookup else "with no name, which is a fault in its code"
        entry = f"The entry '{covering}' in '{listed.key}'"
        message = f"{entry} covers the tensor, but misses: vLLM builds the layer {looked_up}."
    else:
        alike = [entry for entry in listed.entries if layer in entry]
        covering = next(iter(alike or get_close_matches(layer, listed.entries, n=1, cutoff=0.7)), None)
        nearest = f" The nearest entry is '{covering}'." if covering else ""
        lacking = f"The ignore list ('{listed.key}') lacks {_named(part, problem)}"
        message = f"{lacking}, which the checkpoint stores unquantized.{nearest}"
    export = f"quantize {part} too."
    edits = edits if lookup else []
    return Cause(kind="ignore-list", message=message, symptoms=[problem], export=export, edits=edits, pattern=covering)


def _covering_too_much(problem: Problem, layer: str, listed: _IgnoreList, stored: StoredLayers) -> Cause:
    part = in_any_block(layer)
    covering = next(iter(listed.covering(layer)), None)
    why = f"the entry '{covering}' in '{listed.key}' has vLLM build" if covering else "vLLM builds"
    named = _named(layer if covering else part, problem)
    return Cause(
        kind="ignore-list",
        message=f"The checkpoint has quantized {named}, but {why} it unquantized.",
        symptoms=[problem],
        export=f"leave {part} unquantized, by naming it in the exporter's ignore list.",
        edits=listed.removing(stored.those(quantized=True, within=part)),
        pattern=covering,
    )


def _never_offered(problem: Problem, built: LayerInfo, listed: _IgnoreList) -> Cause | None:
    """No tensor was offered to the layer, as with a draft's head. An entry for its neighbours may be meant for it."""
    lookup = built.lookup_name or ""
    parent, _, last = lookup.rpartition(".")
    meant = next((e for e in listed.entries if e.startswith(f"{parent}.") and last in e[len(parent) :]), None)
    if not built.quantized or not meant or listed.covering(lookup):
        return None
    return Cause(
        kind="ignore-list",
        message=f"vLLM builds the layer under the name '{lookup}', which the entry '{meant}' in '{listed.key}' misses.",
        symptoms=[problem],
        export=f"name {lookup} in the exporter's ignore list.",
        edits=listed.adding(lookup, [lookup]),
        pattern=meant,
    )


def _fused_in_part(problem: Problem, fused: str, listed: _IgnoreList, stored: StoredLayers) -> Cause:
    """vLLM makes one layer of several, and refuses a list that has only some of them."""
    block = re.sub(r".*?(?=\.\d+\.)", "", fused.rpartition(".")[0], count=1)
    parents = (layer.rpartition(".")[0] for layer in stored.quantized)
    parent = in_any_block(next((name for name in parents if name.endswith(block)), fused))
    plain = [
        layer for layer in stored.linear(stored.those(quantized=False, within=parent)) if not listed.covering(layer)
    ]
    edits = listed.removing(stored.those(quantized=True, within=parent))
    edits += listed.adding(stored.plain_part(plain[0]), plain) if plain else []
    # The list may lack a part that is not stored at all, such as v_proj where Gemma-4's keys are its values.
    edits = edits or listed.adding(in_any_block(fused.rpartition(".")[0]), [fused])
    return Cause(
        kind="ignore-list",
        message=f"The ignore list ('{listed.key}') has only some of the layers that vLLM fuses into {fused}.",
        symptoms=[problem],
        export=f"quantize all of the layers that make up {in_any_block(fused)}, or none of them.",
        edits=edits,
    )


def _named(part: str, problem: Problem) -> str:
    role = next((role for pattern, role in _PARTS.items() if re.search(pattern, part)), None)
    role = "the draft" if problem.in_draft else role
    return f"{role} ({part})" if role else part


def _matches(pattern: str, name: str) -> bool:
    """Wide enough for every exporter's syntax. It only picks the entry to name: the verdict is vLLM's."""
    if pattern.startswith(("re:", "-:")):
        try:
            return bool(re.match(pattern.partition(":")[2], name))
        except re.error:
            return False
    return fnmatchcase(name, pattern) or f".{pattern}." in f".{name}."
