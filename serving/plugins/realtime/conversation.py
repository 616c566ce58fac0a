"""A session's items, and the chat messages that they stand for."""

import json
import math
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field

from serving.plugins.apis.fields import Json, RequestError, allow_only, kind_of, objects, printable, string, unsupported
from serving.plugins.realtime.pcm import BYTES_PER_MS, chat_part, decode_audio

MAX_BYTES = 64 * 2**20
MAX_ITEMS = 4096
# The model gives no timestamps. English and Chinese are both spoken at about 15 bytes of UTF-8 a second.
_MS_PER_TEXT_BYTE = 1000 / 15
_COMMON = ("type", "id", "object", "status")
_ITEM_FIELDS = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
}
_PART_FIELDS: dict[str, dict[str, tuple[str, ...]]] = {
    "system": {"input_text": ("text",)},
    "user": {"input_text": ("text",), "input_audio": ("audio", "transcript"), "input_image": ("image_url", "detail")},
    "assistant": {"output_text": ("text",), "output_audio": ("transcript",)},
}


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


@dataclass(eq=False)
class Item:
    shown: Json
    """What events show of it, which is all but its media."""
    media: dict[int, Json] = field(default_factory=dict)
    """The chat parts for its audio and images, by their index in the content."""
    audio_bytes: int = 0
    """How much speech the client was sent."""
    size: int = 0

    @property
    def id(self) -> str:
        return str(self.shown["id"])

    @property
    def audio_ms(self) -> int:
        return math.ceil(self.audio_bytes / BYTES_PER_MS)

    def truncate(self, heard_ms: int) -> None:
        """Keep the part of the transcript that is estimated to be spoken by then."""
        [part], length_ms = self.shown["content"], self.audio_ms
        text = part["transcript"].encode(errors="surrogatepass")
        is_whole = self.shown["status"] == "completed" and length_ms
        kept = int(len(text) * heard_ms / length_ms if is_whole else heard_ms / _MS_PER_TEXT_BYTE)
        if kept < len(text):
            # Of a word that was cut, nothing is kept. Text without spaces is cut between characters.
            head, space, _ = text[: kept + 1].rpartition(b" ")
            part["transcript"] = (head if space or text.isascii() else text[:kept]).decode(errors="ignore")
        self.audio_bytes = heard_ms * BYTES_PER_MS


def new_item(item_id: str = "", /, **fields: object) -> Item:
    return Item({"id": item_id or new_id("item"), "object": "realtime.item", "status": "completed", **fields})


def spoken_item(item_id: str, audio: bytes) -> Item:
    item = new_item(item_id, type="message", role="user", content=[{"type": "input_audio"}])
    item.media[0] = chat_part(audio)
    return item


def read_item(given: Json, path: str) -> Item:
    """Check an item that the client wrote."""
    kind = kind_of(given, path, _ITEM_FIELDS)
    allow_only(given, path, (*_COMMON, *_ITEM_FIELDS[kind]))
    item = new_item(string(given, path, "id", ""), type=kind)
    if kind != "message":
        item.shown |= {name: string(given, path, name) for name in _ITEM_FIELDS[kind]}
        return item
    if (role := string(given, path, "role")) not in _PART_FIELDS:
        raise unsupported(f"{path}.role", f"Use one of: {', '.join(_PART_FIELDS)}.")
    if not isinstance(given.get("content"), list):
        raise RequestError(f"{path}.content", f"'{path}.content' must be a list.", "invalid_type")
    item.shown |= {"role": role, "content": []}
    for index, (part, where) in enumerate(objects(given, path, "content")):
        shown = {"type": (part_kind := kind_of(part, where, _PART_FIELDS[role]))}
        allow_only(part, where, ("type", *(names := _PART_FIELDS[role][part_kind])))
        if part_kind == "input_audio":
            item.media[index] = chat_part(decode_audio(part, where))
        elif part_kind == "input_image":
            item.media[index] = {"type": "image_url", "image_url": {"url": string(part, where, "image_url")}}
        else:
            shown[names[0]] = string(part, where, names[0])
        item.shown["content"].append(shown)
    return item


def chat_messages(instructions: str, items: Iterable[Item]) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for item in items:
        shown = item.shown
        if shown["type"] == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": shown["call_id"], "content": shown["output"]})
        elif shown["type"] == "message":
            if content := _chat_content(item):
                messages.append({"role": shown["role"], "content": content})
        elif shown["status"] == "completed":  # A call that was cut has no valid arguments.
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            function = {"name": shown["name"], "arguments": shown["arguments"]}
            call = {"id": shown["call_id"], "type": "function", "function": function}
            messages[-1].setdefault("tool_calls", []).append(call)
    return messages


def _chat_content(item: Item) -> list[Json] | str:
    texts = [part.get("text") or part.get("transcript") or "" for part in item.shown["content"]]
    if not item.media:
        return "\n".join(filter(None, texts))
    return [item.media.get(index) or {"type": "text", "text": text} for index, text in enumerate(texts)]


class Conversation:
    def __init__(self) -> None:
        self.id = new_id("conv")
        self.items: list[Item] = []

    def find(self, item_id: str, param: str = "item_id") -> Item:
        if not (item := next((item for item in self.items if item.id == item_id), None)):
            raise RequestError(param, f"There is no item '{printable(item_id)}'.", "item_not_found")
        return item

    def previous_id(self, item: Item) -> str | None:
        index = self.items.index(item) if item in self.items else 0
        return self.items[index - 1].id if index else None

    def add(self, item: Item, after: str = "", *, may_evict: bool = True) -> None:
        if any(other.id == item.id for other in self.items):
            raise RequestError("item.id", f"There is already an item '{printable(item.id)}'.", "item_exists")
        index = 0 if after == "root" else len(self.items)
        if after not in ("", "root"):
            index = self.items.index(self.find(after, "previous_item_id")) + 1
        item.size = len(json.dumps([item.shown, item.media]))
        if not _fits([item] if may_evict else [*self.items, item]):
            message = f"A conversation is limited to {MAX_ITEMS} items and {MAX_BYTES >> 20} MiB."
            raise RequestError("item", message, "conversation_full")
        self.items.insert(index, item)
        while not _fits(self.items):
            self.items.remove(next(other for other in self.items if other is not item))


def _fits(items: list[Item]) -> bool:
    return len(items) <= MAX_ITEMS and sum(item.size for item in items) <= MAX_BYTES


def newer_half(items: list[Item]) -> list[Item]:
    """Returns the system messages and the newer turns, or all the items if they are one turn."""
    turns = [index for index, item in enumerate(items) if item.shown.get("role") == "user"]
    start = turns[len(turns) // 2] if len(turns) > 1 else 0
    return [item for index, item in enumerate(items) if index >= start or item.shown.get("role") == "system"]
