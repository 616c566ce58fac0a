"""Finds the causes of a dry load's faults in the checkpoint's headers, so that each is told once."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from serving.messages.dry_load import Problem
from serving.preflight.cause import Cause
from serving.preflight.checkpoints.reader import Checkpoint
from serving.preflight.diagnosis.ignore_lists import ignore_list_cause
from serving.preflight.edits import SHARDS, Edit, renamed

_REPEATED = re.compile(r"(?:^|\.)(?P<old>(?P<new>(?:[A-Za-z_]\w*\.){1,3}?)(?P=new)+)")
# What torch.compile, the data-parallel wrappers, activation checkpointing and PEFT leave in a saved model's names.
_WRAPPER = re.compile(
    r"(?:^|\.)(?P<old>(_orig_mod|_\w+_wrapped_module|base_layer)\.|^module\.|^base_model\.model\.)(?P<new>)"
)
_TOWER_INSIDE = re.compile(r"\.(?P<old>language_model\.(?P<new>(visual|vision_tower|audio_tower)\.))")
_MISNAMINGS = {
    _REPEATED: "have a repeated prefix: '{old}' stands for '{new}'",
    _WRAPPER: "have '{old}' in their names, which a wrapper around the model left there",
    _TOWER_INSIDE: "have the prefix of the language model, which they are no part of: '{old}' stands for '{new}'",
}
_ABOUT_NAMES = ("unused-tensor", "not-loaded")


def find_causes(problems: Sequence[Problem], checkpoint: Checkpoint) -> Iterator[Cause]:
    """In the order of their first symptoms. No problem is a symptom of two."""
    left = [problem for problem in problems if problem.severity == "fault"]
    while left:
        for find in (_misnamed, _no_settings, ignore_list_cause, _unheld, _vocabulary, _transposed):
            if cause := find(left[0], left, checkpoint):
                yield cause
                break
        told = set(map(id, cause.symptoms if cause else left[:1]))
        left = [problem for problem in left if id(problem) not in told]


def missing_mtp_layer(problems: Sequence[Problem], checkpoint: Checkpoint) -> Cause | None:
    """For a deployment whose draft is part of the model's own checkpoint."""
    symptoms = [problem for problem in problems if problem.in_draft and problem.severity == "fault"]
    if not (symptoms and checkpoint.lacks_mtp_layer):
        return None
    return Cause(
        kind="not-loaded",
        message="The MTP draft has no weights: config.json declares an MTP layer, which the checkpoint lacks.",
        symptoms=symptoms,
        export="copy that layer from the base model first. Or serve this checkpoint without --speculative-config.",
    )


def _misnamed(problem: Problem, others: Sequence[Problem], checkpoint: Checkpoint) -> Cause | None:
    if problem.kind not in _ABOUT_NAMES:
        return None
    names = checkpoint.tensors
    for pattern, wording in _MISNAMINGS.items():
        found = Counter(
            m.group("old", "new") for m in map(pattern.search, [problem.tensor] if problem.tensor else names) if m
        )
        if not found:
            continue
        [((old, new), _)] = found.most_common(1)
        changed = [new_name for name in names if (new_name := renamed(name, old, new)) != name]
        # Some models repeat a word on purpose, so a few such names explain nothing unless vLLM stumbled on one.
        if (problem.tensor or len(changed) > len(names) / 2) and names.keys().isdisjoint(changed):
            return Cause(
                kind="prefix",
                message=f"{len(changed):,} of the {len(names):,} tensors {wording.format(old=old, new=new)}.",
                symptoms=[other for other in others if other.kind in _ABOUT_NAMES],
                export="save each tensor under the name that it has in the original checkpoint.",
                edits=[Edit(checkpoint=checkpoint.name, file=SHARDS, rename=(old, new))],
            )
    return None


def _no_settings(problem: Problem, others: Sequence[Problem], checkpoint: Checkpoint) -> Cause | None:
    quantized = checkpoint.layers.those(quantized=True) if problem.tensor and not checkpoint.quantization else []
    has_scales = quantized and any("scale" in name for name in checkpoint.tensors)
    if not has_scales or (problem.layer and problem.layer.quantized):
        return None
    return Cause(
        kind="config",
        message=f"{len(quantized):,} layers are stored quantized, but config.json has no quantization_config.",
        symptoms=[other for other in others if other.tensor],
        export="keep the config.json that the quantizer writes, and not the original model's.",
    )


def _unheld(problem: Problem, others: Sequence[Problem], checkpoint: Checkpoint) -> Cause | None:
    if not checkpoint.unheld or not (problem.kind == "not-loaded" or "never loaded" in problem.message):
        return None
    return Cause(
        kind="index",
        message=unheld_message(checkpoint),
        symptoms=[problem, *(other for other in others if other.kind == "not-loaded" and other is not problem)],
        export="write those tensors to the shards. If the files come from two revisions, download one of them again.",
    )


def unheld_message(checkpoint: Checkpoint) -> str:
    first, *others = checkpoint.unheld
    return f"The index lists {first}{f' and {len(others):,} more' if others else ''}, which no shard holds."


def _vocabulary(problem: Problem, others: Sequence[Problem], checkpoint: Checkpoint) -> Cause | None:
    keys = ("text_config", "vocab_size") if "text_config" in checkpoint.config else ("vocab_size",)
    settings = checkpoint.config.get("text_config", checkpoint.config)
    size = settings.get("vocab_size") if isinstance(settings, dict) else None
    tensor = checkpoint.tensors.get(problem.tensor or "")
    is_table = re.search(r"(embed_tokens|embeddings|lm_head)\.weight$", problem.tensor or "")
    if problem.kind != "shape" or not (is_table and tensor and tensor.shape and size) or tensor.shape[0] == size:
        return None
    return Cause(
        kind="config",
        message=f"config.json has a vocab_size of {size}, but {problem.tensor} has {tensor.shape[0]} rows.",
        symptoms=[problem],
        export="give the embedding and the head the same number of rows.",
        edits=[Edit(checkpoint=checkpoint.name, file="config.json", keys=keys, value=tensor.shape[0])],
    )


def _transposed(problem: Problem, others: Sequence[Problem], checkpoint: Checkpoint) -> Cause | None:
    """Stacked experts that have the sizes of the config, and still do not fit."""
    stack = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", problem.tensor or "")
    down = checkpoint.tensors.get(f"{stack[1]}.down_proj") if stack and problem.kind == "shape" else None
    settings = checkpoint.config.get("text_config", checkpoint.config)
    if not down or not isinstance(settings, dict):
        return None
    sizes = (settings.get("hidden_size"), settings.get("moe_intermediate_size") or settings.get("intermediate_size"))
    if down.shape[1:] not in (sizes, sizes[::-1]):
        return None
    return Cause(
        kind="shape",
        message="The stacked experts are transposed: they have the config's sizes, in the other order than vLLM reads.",
        symptoms=[problem, *(o for o in others if o is not problem and ".experts." in (o.tensor or ""))],
        export="swap the last two dimensions of each experts.gate_up_proj and experts.down_proj.",
    )
