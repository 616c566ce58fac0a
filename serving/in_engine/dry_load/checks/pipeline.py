"""A pipeline split that loads, and answers wrongly."""

from typing import Any

from torch import nn

from serving.in_engine import versions
from serving.in_engine.dry_load.layers import source_files
from serving.messages.dry_load import LAYER_PARTITION, Problem


def cut_sharing(config: Any, model: nn.Module) -> list[Problem]:
    """In sparse attention, a layer without an indexer attends to the tokens that an earlier layer's indexer picked."""
    settings = config.model_config.hf_text_config
    shares = (getattr(settings, "index_topk_freq", None) or 1) > 1 or getattr(settings, "index_topk_pattern", None)
    if not shares or versions.sends_topk_indices(model):
        return []
    sparse = ((name, m) for name, m in model.named_modules() if hasattr(m, "indexer") and hasattr(m, "kv_b_proj"))
    name, first = next(sparse, ("", None))
    if first is None or first.indexer is not None:
        return []
    message = (
        f"A pipeline stage starts at {name}, which has no indexer. This vLLM does not send it the "
        "tokens that the stage before picked, so it would answer wrongly."
    )
    return [Problem(kind="config", message=message, subject=LAYER_PARTITION, files=source_files(model, name))]
