"""Detects a pipeline split that loads but gives wrong answers."""

from typing import Any

from torch import nn

from serving.in_engine import versions
from serving.in_engine.dry_load.layers import source_files
from serving.messages.dry_load import LAYER_PARTITION, Problem


def check_indexer_split(config: Any, model: nn.Module) -> list[Problem]:
    """Reports a stage that starts at a sparse attention layer with no indexer.

    Such a layer reuses the top-k indices of an earlier layer's indexer, which would be on the previous stage.
    """
    settings = config.model_config.hf_text_config
    shares_indices = (getattr(settings, "index_topk_freq", None) or 1) > 1 or getattr(
        settings, "index_topk_pattern", None
    )
    if not shares_indices or versions.sends_topk_indices(model):
        return []
    sparse = ((name, m) for name, m in model.named_modules() if hasattr(m, "indexer") and hasattr(m, "kv_b_proj"))
    name, first = next(sparse, ("", None))
    if first is None or first.indexer is not None:
        return []
    message = (
        f"A pipeline stage starts at {name}, which has no indexer. This vLLM does not send it the "
        "top-k indices of the previous stage, so it would answer wrongly."
    )
    return [Problem(kind="config", message=message, subject=LAYER_PARTITION, files=source_files(model, name))]
