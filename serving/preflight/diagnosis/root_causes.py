"""Traces dry load faults to root causes in the checkpoint's headers, so that each cause is reported once."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from serving.messages.dry_load import Problem
from serving.preflight.checkpoints.reader import Checkpoint
from serving.preflight.diagnosis.ignore_lists import ignore_list_cause
from serving.preflight.edits import SHARDS, Edit, renamed
from serving.preflight.report import RootCause

_REPEATED = re.compile(r"(?:^|\.)(?P<old>(?P<new>(?:[A-Za-z_]\w*\.){1,3}?)(?P=new)+)")
# Prefixes that torch.compile, DDP, FSDP, activation checkpointing and PEFT leave in saved tensor names.
_WRAPPER = re.compile(
    r"(?:^|\.)(?P<old>(_orig_mod|_\w+_wrapped_module|base_layer)\.|^module\.|^base_model\.model\.)(?P<new>)"
)
_NESTED_TOWER = re.compile(r"\.(?P<old>language_model\.(?P<new>(visual|vision_tower|audio_tower)\.))")
_BAD_PREFIXES = {
    _REPEATED: "have a repeated prefix: '{old}' should be '{new}'",
    _WRAPPER: "have '{old}' in their names, which a wrapper around the model left there",
    _NESTED_TOWER: "have the language model's prefix, but are not part of it: '{old}' should be '{new}'",
}
_NAMING_KINDS = ("unused-tensor", "not-loaded")


def find_causes(problems: Sequence[Problem], checkpoint: Checkpoint) -> Iterator[RootCause]:
    """Yields root causes in the order of their first symptoms. Each problem has at most one cause."""
    remaining = [problem for problem in problems if problem.severity == "fault"]
    while remaining:
        for find in (
            _bad_prefix,
            _missing_quantization_config,
            ignore_list_cause,
            _missing_from_shards,
            _wrong_vocab_size,
            _transposed_experts,
        ):
            if cause := find(remaining[0], remaining, checkpoint):
                yield cause
                break
        explained = set(map(id, cause.symptoms if cause else remaining[:1]))
        remaining = [problem for problem in remaining if id(problem) not in explained]


def missing_mtp_layer(problems: Sequence[Problem], checkpoint: Checkpoint) -> RootCause | None:
    """Explains draft faults by a missing MTP layer. Applies when the draft is in the target's checkpoint."""
    symptoms = [problem for problem in problems if problem.in_draft and problem.severity == "fault"]
    if not (symptoms and checkpoint.lacks_mtp_layer):
        return None
    return RootCause(
        kind="not-loaded",
        message="The MTP draft has no weights: config.json declares an MTP layer, which the checkpoint lacks.",
        symptoms=symptoms,
        export="copy that layer from the base model first. Or serve this checkpoint without --speculative-config.",
    )


def _bad_prefix(problem: Problem, others: Sequence[Problem], checkpoint: Checkpoint) -> RootCause | None:
    if problem.kind not in _NAMING_KINDS:
        return None
    names = checkpoint.tensors
    for pattern, template in _BAD_PREFIXES.items():
        found = Counter(
            m.group("old", "new") for m in map(pattern.search, [problem.tensor] if problem.tensor else names) if m
        )
        if not found:
            continue
        [((old, new), _)] = found.most_common(1)
        changed = [new_name for name in names if (new_name := renamed(name, old, new)) != name]
        # Some models repeat a component on purpose, so a minority of such names counts only if vLLM failed on one.
        if (problem.tensor or len(changed) > len(names) / 2) and names.keys().isdisjoint(changed):
            return RootCause(
                kind="prefix",
                message=f"{len(changed):,} of the {len(names):,} tensors {template.format(old=old, new=new)}.",
                symptoms=[other for other in others if other.kind in _NAMING_KINDS],
                export="save each tensor under the name that it has in the original checkpoint.",
                edits=[Edit(checkpoint=checkpoint.name, file=SHARDS, rename=(old, new))],
            )
    return None


def _missing_quantization_config(
    problem: Problem, others: Sequence[Problem], checkpoint: Checkpoint
) -> RootCause | None:
    quantized = checkpoint.layers.select(quantized=True) if problem.tensor and not checkpoint.quantization else []
    has_scales = quantized and any("scale" in name for name in checkpoint.tensors)
    if not has_scales or (problem.layer and problem.layer.quantized):
        return None
    return RootCause(
        kind="config",
        message=f"{len(quantized):,} layers are stored quantized, but config.json has no quantization_config.",
        symptoms=[other for other in others if other.tensor],
        export="keep the config.json that the quantizer writes, and not the original model's.",
    )


def _missing_from_shards(problem: Problem, others: Sequence[Problem], checkpoint: Checkpoint) -> RootCause | None:
    if not checkpoint.missing_tensors or not (problem.kind == "not-loaded" or "never loaded" in problem.message):
        return None
    return RootCause(
        kind="index",
        message=missing_tensors_message(checkpoint),
        symptoms=[problem, *(other for other in others if other.kind == "not-loaded" and other is not problem)],
        export="write those tensors to the shards. If the files come from two revisions, download one of them again.",
    )


def missing_tensors_message(checkpoint: Checkpoint) -> str:
    first, *others = checkpoint.missing_tensors
    return f"The index lists {first}{f' and {len(others):,} more' if others else ''}, which no shard holds."


def _wrong_vocab_size(problem: Problem, others: Sequence[Problem], checkpoint: Checkpoint) -> RootCause | None:
    keys = ("text_config", "vocab_size") if "text_config" in checkpoint.config else ("vocab_size",)
    settings = checkpoint.config.get("text_config", checkpoint.config)
    size = settings.get("vocab_size") if isinstance(settings, dict) else None
    tensor = checkpoint.tensors.get(problem.tensor or "")
    is_embedding = re.search(r"(embed_tokens|embeddings|lm_head)\.weight$", problem.tensor or "")
    if problem.kind != "shape" or not (is_embedding and tensor and tensor.shape and size) or tensor.shape[0] == size:
        return None
    return RootCause(
        kind="config",
        message=f"config.json has a vocab_size of {size}, but {problem.tensor} has {tensor.shape[0]} rows.",
        symptoms=[problem],
        export="give the embedding and the head the same number of rows.",
        edits=[Edit(checkpoint=checkpoint.name, file="config.json", keys=keys, value=tensor.shape[0])],
    )


def _transposed_experts(problem: Problem, others: Sequence[Problem], checkpoint: Checkpoint) -> RootCause | None:
    """Detects stacked expert weights that have the config's sizes in the wrong order."""
    stack = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", problem.tensor or "")
    down = checkpoint.tensors.get(f"{stack[1]}.down_proj") if stack and problem.kind == "shape" else None
    settings = checkpoint.config.get("text_config", checkpoint.config)
    if not down or not isinstance(settings, dict):
        return None
    sizes = (settings.get("hidden_size"), settings.get("moe_intermediate_size") or settings.get("intermediate_size"))
    if down.shape[1:] not in (sizes, sizes[::-1]):
        return None
    return RootCause(
        kind="shape",
        message="The stacked experts are transposed: they have the config's sizes, but not in vLLM's order.",
        symptoms=[problem, *(o for o in others if o is not problem and ".experts." in (o.tensor or ""))],
        export="swap the last two dimensions of each experts.gate_up_proj and experts.down_proj.",
    )
