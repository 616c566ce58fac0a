"""Turns the chunks of one chat stream into a realtime response's items and events."""

from typing import Protocol

from serving.plugins.apis.fields import Json
from serving.plugins.realtime.conversation import Conversation, Item, new_id, new_item


class Emit(Protocol):
    def __call__(self, kind: str, /, **fields: object) -> None: ...


class Response:
    """`conversation` is None for a response that stays out of it."""

    def __init__(self, emit: Emit, settings: Json, conversation: Conversation | None) -> None:
        self.id, self.settings = new_id("resp"), settings
        self.is_done = False
        self._emit, self._conversation = emit, conversation
        self._spoken = settings["output_modalities"] == ["audio"]
        self._text_field, self._text_event = (
            ("transcript", "response.output_audio_transcript") if self._spoken else ("text", "response.output_text")
        )
        self._output: list[Item] = []
        self._message: Item | None = None
        self._calls: dict[int, Item] = {}
        self._finish_reason: str | None = None
        self._usage: Json | None = None
        emit("response.created", response=self._shown("in_progress", None))

    def writes(self, item: Item) -> bool:
        return not self.is_done and item in self._output

    def add_chunk(self, chunk: Json) -> None:
        if self.is_done:
            return
        self._usage = chunk.get("usage") or self._usage
        for choice in chunk["choices"]:
            delta = choice["delta"]
            audio = delta.get("audio") or {}
            if text := audio.get("transcript") or delta.get("content"):
                self._add_text(text)
            for call in delta.get("tool_calls") or ():
                self._add_call(call)
            # The talker makes a sound even for a reply that has only calls.
            if audio.get("data") and (self._message or not self._calls):
                self._add_audio(audio["data"])
            self._finish_reason = choice.get("finish_reason") or self._finish_reason

    def problem(self) -> str | None:
        """Returns what is wrong with a stream that has ended without an error."""
        if not self._finish_reason:
            return "The engine ended the response early."
        message = self._message
        if self._spoken and message and not message.audio_bytes and message.shown["content"][0]["transcript"].strip():
            return "The speech stages made no audio for this response."
        return None

    def complete(self) -> None:
        if self._finish_reason == "length":
            self.end("incomplete", reason="max_output_tokens")
        else:
            self.end("completed")

    def end(self, status: str, **details: object) -> None:
        if self.is_done:
            return
        self.is_done = True
        for item in self._output:
            item.shown["status"] = "completed" if status == "completed" else "incomplete"
            if item is self._message:
                self._end_message(item)
            elif status == "completed":  # Clients run the tool at this event.
                call = {name: item.shown[name] for name in ("call_id", "name", "arguments")}
                self._emit("response.function_call_arguments.done", **self._place(item), **call)
            self._announce(item, "done")
        shown = self._shown(status, None if status == "completed" else {"type": status, **details})
        self._emit("response.done", response=shown)
        if self._spoken and self._message and status in ("cancelled", "failed"):
            self._message.truncate(self._message.audio_ms)

    def _open(self, **fields: object) -> Item:
        self._output.append(item := new_item(status="in_progress", **fields))
        if self._conversation:
            self._conversation.add(item)
        self._announce(item, "added")
        return item

    def _announce(self, item: Item, step: str) -> None:
        index = self._output.index(item)
        self._emit(f"response.output_item.{step}", response_id=self.id, output_index=index, item=item.shown)
        if self._conversation:
            previous = self._conversation.previous_id(item)
            self._emit(f"conversation.item.{step}", previous_item_id=previous, item=item.shown)

    def _place(self, item: Item) -> Json:
        place = {"response_id": self.id, "item_id": item.id, "output_index": self._output.index(item)}
        return place | {"content_index": 0} if item is self._message else place

    def _open_message(self) -> Item:
        if not self._message:
            item = self._message = self._open(type="message", role="assistant", content=[])
            item.shown["content"].append({"type": f"output_{self._part_type}", self._text_field: ""})
            part = {"type": self._part_type, self._text_field: ""}
            self._emit("response.content_part.added", **self._place(item), part=part)
        return self._message

    @property
    def _part_type(self) -> str:
        return "audio" if self._spoken else "text"

    def _add_text(self, text: str) -> None:
        item = self._open_message()
        item.shown["content"][0][self._text_field] += text
        self._emit(f"{self._text_event}.delta", **self._place(item), delta=text)

    def _add_audio(self, data: str) -> None:
        item = self._open_message()
        item.audio_bytes += len(data.rstrip("=")) * 3 // 4
        self._emit("response.output_audio.delta", **self._place(item), delta=data)

    def _end_message(self, item: Item) -> None:
        place, text = self._place(item), {self._text_field: item.shown["content"][0][self._text_field]}
        if self._spoken:
            self._emit("response.output_audio.done", **place)
        self._emit(f"{self._text_event}.done", **place, **text)
        self._emit("response.content_part.done", **place, part={"type": self._part_type, **text})

    def _add_call(self, call: Json) -> None:
        function = call.get("function") or {}
        if not (item := self._calls.get(call["index"])):
            item = self._open(type="function_call", call_id=call["id"], name=function["name"], arguments="")
            self._calls[call["index"]] = item
        if arguments := function.get("arguments"):
            item.shown["arguments"] += arguments
            delta = {"call_id": item.shown["call_id"], "delta": arguments}
            self._emit("response.function_call_arguments.delta", **self._place(item), **delta)

    def _shown(self, status: str, details: Json | None) -> Json:
        return {
            "object": "realtime.response",
            "id": self.id,
            "status": status,
            "status_details": details,
            "output": [item.shown for item in self._output],
            "conversation_id": self._conversation and self._conversation.id,
            "audio": {"output": self.settings["audio"]["output"]},
            "usage": self._usage and _realtime_usage(self._usage),
            **{name: self.settings[name] for name in ("output_modalities", "max_output_tokens", "metadata")},
        }


def _realtime_usage(usage: Json) -> Json:
    audio = (usage.get("completion_tokens_details") or {}).get("audio_tokens") or 0
    return {
        "input_tokens": usage["prompt_tokens"],
        "output_tokens": usage["completion_tokens"],
        "total_tokens": usage["total_tokens"],
        "input_token_details": {"cached_tokens": (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0},
        "output_token_details": {"text_tokens": usage["completion_tokens"] - audio, "audio_tokens": audio},
    }
