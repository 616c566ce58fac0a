"""Reports checkpoint tensors that no rank read."""

import re
from collections.abc import Iterable

from serving.messages.dry_load import DryLoadResult, Problem

# vLLM computes these itself, or needs them only with some KV cache types.
_REDUNDANT = re.compile(r"rotary_emb\.|(position_ids|g_idx)$|attn\.(masked_)?bias$|\.[qkv]_(scale|bias|zero_point)$")
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")


def report_unused(ranks: Iterable[dict[str, bool]], outcome: DryLoadResult) -> None:
    """Adds a warning for an unused tensor next to loaded ones.

    A whole unused module, such as an MTP layer or a tied LM head, is intended and gets only a note.
    """
    seen = [(name, used) for tensors in ranks for name, used in tensors.items()]
    # Skipped ranks hold the other experts, so all experts of a layer count as one.
    used_names = {_EXPERT_NUMBER.sub("N", name) for name, used in seen if used}
    used_parts = set(map(_part, used_names))
    used_kinds = {re.sub(r"\d+", "N", name) for name in used_names}
    left_out: set[str] = set()
    for name in sorted({name for name, used in seen if not used and not _REDUNDANT.search(name)}):
        if _part(name) not in used_parts:
            left_out.add(re.sub(r"(?<!layers)\.\d+$", "", _part(name)))
        elif _EXPERT_NUMBER.sub("N", name) not in used_names and not (
            ".experts." in name and re.sub(r"\d+", "N", name) in used_kinds
        ):
            message = f"{name} has no matching parameter in the model, and vLLM silently skips it."
            outcome.problems.append(Problem(kind="unused-tensor", severity="warning", message=message, tensor=name))
    if left_out:
        shown = sorted(left_out, key=lambda part: (len(part), part))
        more = f" and {len(shown) - 4} more" if len(shown) > 4 else ""
        outcome.notes.append(f"This deployment does not load {', '.join(shown[:4])}{more}.")


def _part(name: str) -> str:
    """Returns the numbered layer that contains a tensor, or else its module."""
    layer = re.match(r".*?\.\d+(?=\.)", name)
    return layer[0] if layer else name.rpartition(".")[0] or name
