"""The text that the talker reads at each step: one token of the thinker's, then the end marker, then padding."""

from typing import Any

import torch
from torch import Tensor

Updates = dict[str, dict[str, Any]]


def next_text_embedding(request: dict[str, Any]) -> tuple[Tensor, Updates]:
    """Returns a thinker's embedding on the host, [1, hidden_size], and the updates to the request's buffer.

    The scheduler holds a request back until its next token has come, so an empty queue means that the text has ended.
    """
    embed = request["embed"]
    width = embed["tts_pad"].shape[-1]
    queued = [rows.view(-1, width) for name in ("cached_decode", "decode") if (rows := embed.get(name)) is not None]
    if not sum(map(len, queued)):
        marker = embed["tts_pad" if has_ended(request) else "tts_eos"].view(-1, width)[-1:]
        return marker, {"meta": {"eos_emitted": True}}
    queue = queued[0] if len(queued) == 1 else torch.cat(queued)
    return queue[:1], {"embed": {"decode": None, "cached_decode": queue[1:] if len(queue) > 1 else None}}


def has_ended(request: dict[str, Any]) -> bool:
    """Whether the talker has read the end marker."""
    return bool(request.get("meta", {}).get("eos_emitted"))
