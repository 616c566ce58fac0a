"""Reads from vLLM's flags which drafts and adapters they name. What is malformed is left for vLLM to report."""

import json
from collections.abc import Sequence
from typing import Any

from serving.catalog.flags import Flag, overlay

SPECULATIVE_CONFIG = "speculative-config"


def last_values(flags: Sequence[Flag], name: str) -> tuple[str, ...]:
    return next((flag.values for flag in reversed(flags) if flag.name == name and flag.values), ())


def last_value(flags: Sequence[Flag], name: str) -> str | None:
    return next(iter(last_values(flags, name)), None)


def speculative_config(flags: Sequence[Flag]) -> dict[str, Any] | None:
    """The JSON and the dotted flags as one object. None without speculative decoding."""
    own = [flag for flag in flags if flag.name == SPECULATIVE_CONFIG and len(flag.values) == 1]
    if not own and not any(flag.name in ("spec-method", "spec-model", "spec-tokens") for flag in flags):
        return None
    try:
        whole = dict(json.loads(last_value([flag for flag in own if not flag.keys], SPECULATIVE_CONFIG) or "{}"))
    except (ValueError, TypeError):
        return None
    merged: Any = overlay({SPECULATIVE_CONFIG: whole}, [flag for flag in own if flag.keys])[0][SPECULATIVE_CONFIG]
    return {key.replace("-", "_"): value for key, value in merged.items()}


def draft_of(flags: Sequence[Flag]) -> tuple[str, str | None] | None:
    """The checkpoint and revision of a draft that is not part of the model's own."""
    settings = speculative_config(flags) or {}
    model, revision = last_value(flags, "spec-model") or settings.get("model"), settings.get("revision")
    return (model, revision and str(revision)) if isinstance(model, str) and "/" in model else None


def adapter_path(module: str) -> str | None:
    """The folder or hub id in one value of --lora-modules, which is NAME=PATH or JSON."""
    try:
        path = json.loads(module)["path"] if module.startswith("{") else module.split("=")[1]
    except (ValueError, LookupError):
        return None
    return path if isinstance(path, str) else None


def with_adapter_path(module: str, path: str) -> str:
    settings = json.loads(module) if module.startswith("{") else {"name": module.split("=")[0]}
    return json.dumps(settings | {"path": path})
