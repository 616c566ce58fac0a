"""Handles the client's events in one realtime session."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Collection

from serving.plugins.apis.fields import Json, RequestError, allow_only, kind_of, mapping, objects, string
from serving.plugins.metering.errors import error_body
from serving.plugins.realtime.chat_stream import ChatStream
from serving.plugins.realtime.conversation import (
    Conversation,
    Item,
    chat_messages,
    new_id,
    newer_half,
    read_item,
    spoken_item,
)
from serving.plugins.realtime.input_audio import InputAudio, Scorer, SpeechStarted
from serving.plugins.realtime.pcm import decode_audio
from serving.plugins.realtime.response import Response
from serving.plugins.realtime.settings import (
    chat_fields,
    default_settings,
    response_settings,
    session_settings,
    whole_number,
)

logger = logging.getLogger("vllm.patchbay")


class Session:
    """`write` queues a message for the client."""

    def __init__(
        self, write: Callable[[str], None], chat: ChatStream, score: Scorer, model: str, voices: Collection[str]
    ) -> None:
        self._write, self._chat, self._voices = write, chat, voices
        self._identity = {"object": "realtime.session", "type": "realtime", "id": new_id("sess"), "model": model}
        self._settings = default_settings()
        self._conversation, self._input = Conversation(), InputAudio(score)
        self._turn_id = new_id("item")
        self._response: Response | None = None
        self._generation: asyncio.Task[None] | None = None
        self._handlers: dict[str, tuple[Callable[[Json], Awaitable[None]], str]] = {
            "session.update": (self._update, "session"),
            "input_audio_buffer.append": (self._append, "audio"),
            "input_audio_buffer.commit": (self._commit, ""),
            "input_audio_buffer.clear": (self._clear, ""),
            "conversation.item.create": (self._create_item, "item previous_item_id"),
            "conversation.item.retrieve": (self._retrieve_item, "item_id"),
            "conversation.item.delete": (self._delete_item, "item_id"),
            "conversation.item.truncate": (self._truncate_item, "item_id content_index audio_end_ms"),
            "response.create": (self._create_response, "response"),
            "response.cancel": (self._cancel_response, "response_id"),
        }
        self._emit("session.created", session=self._identity | self._settings)

    async def handle(self, message: str | bytes) -> None:
        """An event that is rejected leaves the session open."""
        event: Json = {}
        try:
            event = _parse(message)
            handler, fields = self._handlers[kind_of(event, "", self._handlers)]
            allow_only(event, "", ("type", "event_id", *fields.split()))
            await handler(event)
        except RequestError as error:
            self._emit_error(error, cause if isinstance(cause := event.get("event_id"), str) else None)

    async def cancel(self, reason: str = "client_cancelled") -> None:
        if self._response:
            self._response.end("cancelled", reason=reason)
        if task := self._generation:
            task.cancel()
            await asyncio.wait([task])

    def _emit(self, kind: str, /, **fields: object) -> None:
        self._write(json.dumps({"type": kind, "event_id": new_id("event"), **fields}))

    def _emit_error(self, error: RequestError, event_id: str | None = None) -> Json:
        details = error_body(error.status, error.code, str(error), error.param or None)["error"]
        self._emit("error", error=details | {"event_id": event_id})
        return {"type": details["type"], "code": error.code}

    async def _update(self, event: Json) -> None:
        self._settings = session_settings(self._settings, mapping(event, "", "session"), self._voices)
        self._emit("session.updated", session=self._identity | self._settings)

    async def _append(self, event: Json) -> None:
        detection = self._settings["audio"]["input"]["turn_detection"]
        for change in await asyncio.to_thread(self._input.append, decode_audio(event, ""), detection):
            if isinstance(change, SpeechStarted):
                self._emit("input_audio_buffer.speech_started", audio_start_ms=change.start_ms, item_id=self._turn_id)
                if detection["interrupt_response"]:
                    await self.cancel("turn_detected")
                continue
            self._emit("input_audio_buffer.speech_stopped", audio_end_ms=change.end_ms, item_id=self._turn_id)
            try:
                self._end_turn(change.audio)
                if detection["create_response"]:
                    await self._create_response({})
            except RequestError as error:  # The rest of the audio may hold another turn.
                self._emit_error(error)

    async def _commit(self, _: Json) -> None:
        if not (audio := self._input.take()):
            raise RequestError("", "The input audio buffer is empty.", "input_audio_buffer_commit_empty")
        self._end_turn(audio)

    async def _clear(self, _: Json) -> None:
        self._input.take()
        self._turn_id = new_id("item")
        self._emit("input_audio_buffer.cleared")

    def _end_turn(self, audio: bytes) -> None:
        item, self._turn_id = spoken_item(self._turn_id, audio), new_id("item")
        previous = self._add(item)
        self._emit("input_audio_buffer.committed", item_id=item.id, previous_item_id=previous)
        self._announce(item, previous)

    def _add(self, item: Item, after: str = "") -> str | None:
        self._conversation.add(item, after, may_evict=self._settings["truncation"] == "auto")
        return self._conversation.previous_id(item)

    def _announce(self, item: Item, previous: str | None) -> None:
        for step in ("added", "done"):
            self._emit(f"conversation.item.{step}", previous_item_id=previous, item=item.shown)

    async def _create_item(self, event: Json) -> None:
        item = read_item(mapping(event, "", "item"), "item")
        self._announce(item, self._add(item, string(event, "", "previous_item_id", "")))

    def _item_of(self, event: Json) -> Item:
        return self._conversation.find(string(event, "", "item_id"))

    async def _retrieve_item(self, event: Json) -> None:
        self._emit("conversation.item.retrieved", item=self._item_of(event).shown)

    async def _delete_item(self, event: Json) -> None:
        self._conversation.items.remove(item := self._item_of(event))
        self._emit("conversation.item.deleted", item_id=item.id)

    async def _truncate_item(self, event: Json) -> None:
        if not (item := self._item_of(event)).audio_bytes:
            raise RequestError("item_id", "Only the assistant's speech can be truncated.", "unsupported_content_type")
        whole_number(event, "", "content_index", 0, 0)
        heard_ms = whole_number(event, "", "audio_end_ms", 0, item.audio_ms)
        if self._response and self._response.writes(item):
            await self.cancel()
        item.truncate(heard_ms)
        self._emit("conversation.item.truncated", item_id=item.id, content_index=0, audio_end_ms=heard_ms)

    async def _cancel_response(self, event: Json) -> None:
        response = self._response
        if not response or response.is_done or event.get("response_id") not in (None, response.id):
            raise RequestError("response_id", "No such response is in progress.", "response_cancel_not_active")
        await self.cancel()

    async def _create_response(self, event: Json) -> None:
        if self._response and not self._response.is_done:
            message = "A response is in progress. Wait for response.done, or cancel it."
            raise RequestError("", message, "conversation_already_has_active_response")
        given = mapping(event, "", "response")
        settings = response_settings(self._settings, given, self._voices)
        has_input = given.get("input") is not None
        items = [self._input_item(*each) for each in objects(given, "response", "input")]
        response = Response(self._emit, settings, self._conversation if settings["conversation"] == "auto" else None)
        may_truncate = not has_input and settings["truncation"] == "auto"
        generation = self._generate(response, items if has_input else list(self._conversation.items), may_truncate)
        self._response, self._generation = response, asyncio.create_task(generation)

    def _input_item(self, given: Json, path: str) -> Item:
        if given.get("type") == "item_reference":
            return self._conversation.find(string(given, path, "id"), f"{path}.id")
        return read_item(given, path)

    async def _generate(self, response: Response, items: list[Item], may_truncate: bool) -> None:
        try:
            await self._stream(response, items, may_truncate)
        except RequestError as error:
            response.end("failed", error=self._emit_error(error))
        except Exception:
            logger.exception("A realtime response failed.")
            response.end("failed", error=self._emit_error(_server_error("The engine failed to respond.")))
        else:
            response.complete()

    async def _stream(self, response: Response, items: list[Item], may_truncate: bool) -> None:
        messages = chat_messages(response.settings["instructions"], items)
        try:
            await self._chat(chat_fields(response.settings) | {"messages": messages}, response.add_chunk)
        except RequestError as error:
            if not (may_truncate and error.code == "context_length_exceeded") or (kept := newer_half(items)) == items:
                raise
            await self._stream(response, kept, may_truncate)
            dropped = set(items) - set(kept)
            self._conversation.items = [item for item in self._conversation.items if item not in dropped]
        if problem := response.problem():
            raise _server_error(problem)


def _server_error(message: str) -> RequestError:
    return RequestError("", message, "server_error", 500)


def _parse(message: str | bytes) -> Json:
    try:
        event = json.loads(message)
    except (ValueError, RecursionError):
        event = None
    if not isinstance(event, dict):
        raise RequestError("", "An event must be a JSON object.", "invalid_json")
    return event
