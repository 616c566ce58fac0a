"""Tokenizes the texts and renders the conversations, with the checkpoint's own tokenizer."""

import json
from collections.abc import Callable
from copy import deepcopy
from datetime import datetime
from pathlib import Path
from typing import Any

import transformers

from serving.in_engine.reference import CheckpointError
from serving.messages.reference import Conversation, ReferenceRequest

_TEXT_TOKENS = 160
_LONG_TOKENS = 1536
_WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size", "index_topk")
_TOKENS_PAST_WINDOW = 768
_TWO_DATES = (datetime(2001, 2, 3, 4, 5, 6), datetime(2012, 11, 10, 19, 18, 17))


def load_tokenizer(folder: Path) -> Any:
    if not any(folder.glob("tokenizer*")):
        raise CheckpointError(f"{folder} has no tokenizer.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # Some multimodal checkpoints keep the template with their processor.
    if not tokenizer.chat_template and (file := folder / "chat_template.json").exists():
        tokenizer.chat_template = json.loads(file.read_text())["chat_template"]
    return tokenizer


def token_ids(request: ReferenceRequest, tokenizer: Any, config: Any) -> tuple[list[list[int]], list[int]]:
    """Tokenize the short texts and the long one, which exceeds the attention window if the context allows."""
    text = config.get_text_config()
    window = max(getattr(text, name, None) or 0 for name in _WINDOW_SETTINGS)
    # A server needs room to generate one token.
    max_length = min(request["context"] or 2**31, getattr(text, "max_position_embeddings", 2**31)) - 1
    length = max(_LONG_TOKENS, window + _TOKENS_PAST_WINDOW if window < max_length else 0)
    texts = [tokenizer.encode(each)[: min(_TEXT_TOKENS, max_length)] for each in request["texts"]]
    return texts, tokenizer.encode(request["long_text"])[: min(length, max_length)]


def renderings(request: ReferenceRequest, tokenizer: Any, conversation: Conversation) -> list[list[int]]:
    """Return the token sequences that a correct server may render for the conversation.

    A server passes message content as a string or as a list of parts, and a template may treat the two differently.
    """

    def render(messages: list[dict[str, Any]], clock: Callable[[str], str]) -> list[int] | None:
        try:
            text = tokenizer.apply_chat_template(
                messages,
                tools=conversation["tools"],
                chat_template=request["template"],
                add_generation_prompt=True,
                tokenize=False,
                **request["template_settings"] | {"strftime_now": clock},
            )
        except Exception:  # noqa: BLE001 - a template may reject a conversation with any exception
            return None
        return list(tokenizer.encode(text, add_special_tokens=False))

    plain = deepcopy(conversation["messages"])
    for call in (call for message in plain for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    in_parts = [
        message | {"content": [{"type": "text", "text": message["content"]}]}
        if message["role"] != "tool" and message["content"]
        else message
        for message in plain
    ]
    found: list[list[int]] = []
    for messages in (plain, in_parts):
        first, second = (render(messages, date.strftime) for date in _TWO_DATES)
        if first != second:
            return []  # The rendering depends on the date.
        # A template that expects a string prints the list's Python repr.
        if first and first not in found and "'type': 'text'" not in tokenizer.decode(first):
            found.append(first)
    return found
