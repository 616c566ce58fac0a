"""Hashes a prompt for prefix-aware routing.

Only a conversation's opening is hashed: its system prompt, tools and first user message. Every later turn repeats it.
"""

import re
from zlib import crc32

import msgspec
from msgspec import Raw

from serving.gateway.api.json_body import Fields

PREFIX_BYTES = 1024
_PIECE_BYTES = 4096
_OPENING_MESSAGES = 8
_MAX_OPENING_BYTES = 8 * 2**20
# Claude Code opens its system prompt with a block that changes in every request, and vLLM leaves that block out.
_STRIPPED_BLOCK = b"x-anthropic-billing-header"
_QUOTE = ord('"')
_USER = Raw(b'"user"')

_PART_VALUES = re.compile(rb'"(?:text|url|data|image_url)"\s*:\s*"([^"\\]*(?:\\.[^"\\]*)*)')


class Affinity(msgspec.Struct, frozen=True, gc=False):
    prefix: int
    """Equal for prompts whose openings agree in their first PREFIX_BYTES."""
    conversation: int
    """Equal for the turns of one conversation."""
    follow_up: bool


class _OpeningComplete(Exception):
    pass


_decoded: list["_PromptMessage"] = []


class _PromptMessage(msgspec.Struct, gc=False):
    role: Raw = Raw()
    content: Raw = Raw()

    def __post_init__(self) -> None:
        """Stops the decoder, which would otherwise read the whole history."""
        if _opening_is_complete():
            raise _OpeningComplete
        _decoded.append(self)


def _opening_is_complete() -> bool:
    return bool(_decoded) and (_decoded[-1].role == _USER or len(_decoded) == _OPENING_MESSAGES)


_decode_messages = msgspec.json.Decoder(list[_PromptMessage]).decode


def _head(raw: Raw, size: int = _PIECE_BYTES) -> bytes:
    return bytes(raw if len(raw) <= size else memoryview(raw)[:size])


def _text(content: Raw) -> bytes:
    """Returns the same text for a string and for content parts, since clients move cache markers between turns."""
    head = _head(content)
    if head and head[0] == _QUOTE:
        return b"" if head.startswith(_STRIPPED_BLOCK, 1) else head[1:-1]
    # Read more than is kept, so that the truncation point does not depend on the JSON between the texts.
    if not (parts := _PART_VALUES.findall(_head(content, 2 * _PIECE_BYTES))):
        return head
    return b"".join([part for part in parts if not part.startswith(_STRIPPED_BLOCK)])[: _PIECE_BYTES - 2]


def _opening(prompt: Raw) -> tuple[list[bytes], bool]:
    """Returns the texts up to the first user message, and whether more messages follow."""
    try:
        return [_text(message.content) for message in _decode_messages(memoryview(prompt)[:_MAX_OPENING_BYTES])], False
    except _OpeningComplete:
        return [_text(message.content) for message in _decoded], True
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        if _opening_is_complete():  # The next message is very long, or holds a lone surrogate.
            return [_text(message.content) for message in _decoded], True
        return [_text(prompt)], False
    finally:
        _decoded.clear()


def affinity_of(fields: Fields, scope: bytes = b"") -> Affinity | None:
    """Hash a request's prompt together with the key's cache scope, since scopes share nothing in the prefix cache."""
    if (prompt := fields.get("messages") or fields.get("input") or fields.get("prompt")) is None:
        return None
    texts, follow_up = _opening(prompt)
    if system := fields.get("system") or fields.get("instructions"):
        texts.insert(0, _text(system))
    if tools := fields.get("tools"):
        texts.insert(-1, _head(tools))
    opening = b"\n".join(filter(None, texts))
    prefix = crc32(opening[:PREFIX_BYTES], crc32(scope))
    return Affinity(prefix, crc32(opening[PREFIX_BYTES:], prefix), follow_up)
