"""The realtime protocol, in front of a scripted chat route. Any sound counts as speech."""

import asyncio
import base64
import json
import random

import pytest
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from starlette.requests import Request
from starlette.responses import JSONResponse, StreamingResponse

from serving.plugins.apis.features import EngineFeatures
from serving.plugins.metering.meter import Meter
from serving.plugins.realtime import conversation
from serving.plugins.realtime.input_audio import MAX_SILENCE_MS, InputAudio, SpeechStopped
from serving.plugins.realtime.middleware import RealtimeMiddleware
from serving.plugins.realtime.settings import default_settings

FEATURES = EngineFeatures(*[frozenset()] * 3, None, False, False, False, omni=True, voices=frozenset(["ethan"]))
VAD = default_settings()["audio"]["input"]["turn_detection"]
EVENT = TypeAdapter(RealtimeServerEvent)
SENTENCE = "one two three four five six seven eight nine ten"


def sound(ms):
    return b"\1" * 48 * ms


def silence(ms):
    return bytes(48 * ms)


def encoded(audio):
    return base64.b64encode(audio).decode()


def chunk(finish_reason=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


def speaks(text, ms):
    return chunk(audio={"transcript": text, "data": encoded(sound(ms))})


def user(text):
    return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}


CALL = chunk(tool_calls=[{"index": 0, "id": "c", "function": {"name": "f", "arguments": '{"a": '}}])
STOP, HANG = chunk("stop"), None


class Client:
    def __init__(self):
        self.script, self.requests, self.max_messages = [speaks(SENTENCE, 1000), STOP], [], 100
        self.sent, self.received = asyncio.Queue(), asyncio.Queue()

    async def chat(self, scope, receive, send):
        self.requests.append(body := await Request(scope, receive).json())
        reply = StreamingResponse(self._events(self.script))
        if len(body["messages"]) > self.max_messages:
            reply = JSONResponse({"error": {"message": "This model's maximum context length is 9 tokens."}}, 400)
        await reply(scope, receive, send)

    async def _events(self, script):
        for step in script:
            yield f"data: {json.dumps(step or await asyncio.Future())}\n\n"

    async def ask(self, kind, until, **fields):
        """Returns the events up to the first of type `until`, each of which fits OpenAI's schema."""
        self.sent.put_nowait({"type": "websocket.receive", "text": json.dumps({"type": kind, **fields})})
        events = []
        while not events or events[-1]["type"] != until:
            if text := (await asyncio.wait_for(self.received.get(), 10)).get("text"):
                events.append(json.loads(text))
                EVENT.validate_python(events[-1])
        return events

    async def respond(self, **response):
        return (await self.ask("response.create", "response.done", response=response))[-1]["response"]

    async def add(self, item, **fields):
        return (await self.ask("conversation.item.create", "conversation.item.done", item=item, **fields))[-1]

    async def history(self):
        self.script = [STOP]
        await self.respond()
        return [message["content"] for message in self.requests[-1]["messages"]]


@pytest.fixture
async def client():
    client = Client()
    app = RealtimeMiddleware(client.chat, lambda: FEATURES, lambda: lambda frame: float(any(frame)))
    scope = {"type": "websocket", "path": "/v1/realtime", "headers": [], "query_string": b"model=m"}
    client.sent.put_nowait({"type": "websocket.connect"})
    session = asyncio.create_task(app(scope, client.sent.get, client.received.put))
    yield client
    client.sent.put_nowait({"type": "websocket.disconnect"})
    await session
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_a_turn_has_openais_events_in_their_order(client):
    events = await client.ask("input_audio_buffer.append", "response.done", audio=encoded(sound(200) + silence(600)))
    assert [event["type"] for event in events] == [
        "session.created",
        *(f"input_audio_buffer.{step}" for step in ("speech_started", "speech_stopped", "committed")),
        *("conversation.item.added", "conversation.item.done"),
        *("response.created", "response.output_item.added", "conversation.item.added", "response.content_part.added"),
        *("response.output_audio_transcript.delta", "response.output_audio.delta"),
        *("response.output_audio.done", "response.output_audio_transcript.done", "response.content_part.done"),
        *("response.output_item.done", "conversation.item.done", "response.done"),
    ]
    assert {event["item_id"] for event in events[1:4]} == {events[4]["item"]["id"]}


@pytest.mark.parametrize("seed", range(30))
def test_turns_are_found_wherever_the_audio_is_cut(seed):
    rng, audio, spoken = random.Random(seed), b"", []
    for _ in range(3):
        click = silence(rng.randint(400, 900)) + b"\1" + silence(400) + b"\0"
        spoken.append(sound(rng.randint(100, 500)) + silence(rng.randint(0, 400)) + sound(100))
        audio += click + spoken[-1] + silence(600)
    buffer, cuts = InputAudio(lambda frame: float(any(frame))), sorted(rng.sample(range(len(audio)), 40))
    pieces = [audio[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    events = [event for piece in pieces for event in buffer.append(piece, VAD)]
    assert [event.audio.strip(b"\0") for event in events if isinstance(event, SpeechStopped)] == spoken
    for started, stopped in zip(events[::2], events[1::2], strict=True):
        assert stopped.audio == audio[started.start_ms * 48 : stopped.end_ms * 48]
        assert 300 <= stopped.audio.index(1) / 48 < 332


def test_silence_is_not_kept_without_end():
    buffer = InputAudio(lambda _: 0.0)
    for _ in range(12):
        assert buffer.append(silence(60_000), VAD) == []
    assert len(buffer.take()) <= len(silence(MAX_SILENCE_MS + 32))


@pytest.mark.parametrize(
    ("text", "ending", "heard_ms", "kept"),
    [
        (SENTENCE, STOP, 500, "one two three four five"),
        (SENTENCE, STOP, 1000, SENTENCE),
        (SENTENCE, HANG, 600, "one two"),
        ("今天的天气很好", HANG, 700, "今天的"),
    ],
)
async def test_the_model_remembers_only_what_was_heard(client, text, ending, heard_ms, kept):
    client.script = [speaks(text, 1000), ending]
    item_id = (await client.ask("response.create", "response.output_audio.delta"))[-1]["item_id"]
    cut = {"item_id": item_id, "content_index": 0, "audio_end_ms": heard_ms}
    await client.ask("conversation.item.truncate", "conversation.item.truncated", **cut)
    assert await client.history() == [kept]


async def test_a_cancelled_call_is_not_run_or_remembered(client):
    client.script = [speaks(SENTENCE, 300), CALL, HANG]
    await client.ask("response.create", "response.function_call_arguments.delta")
    events = await client.ask("response.cancel", "response.done")
    assert "response.function_call_arguments.done" not in [event["type"] for event in events]
    assert [item["status"] for item in events[-1]["response"]["output"]] == ["incomplete"] * 2
    await client.history()
    assert client.requests[-1]["messages"] == [{"role": "assistant", "content": "one"}]


async def test_a_reply_of_only_calls_has_no_sound(client):
    client.script = [CALL, speaks("", 80), STOP]
    assert [item["type"] for item in (await client.respond())["output"]] == ["function_call"]


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ([speaks("Hi", 80), chunk("length")], "incomplete"),
        ([speaks("Hi", 80)], "failed"),
        ([speaks("Hi", 0), STOP], "failed"),
        ([speaks("Hi", 80), STOP, {"error": {"message": "The talker died.", "code": 500}}], "failed"),
    ],
)
async def test_a_response_that_is_cut_or_silent_does_not_pass_as_completed(client, script, status):
    client.script = script
    assert (await client.respond())["status"] == status


async def test_an_overlong_conversation_loses_its_oldest_turns_unless_that_is_disabled(client):
    client.max_messages = 3
    await client.add({**user("rules"), "role": "system"})
    for number in range(8):
        await client.add(user(str(number)))
    await client.ask("session.update", "session.updated", session={"truncation": "disabled"})
    assert (await client.respond())["status_details"]["error"]["code"] == "context_length_exceeded"
    await client.ask("session.update", "session.updated", session={"truncation": "auto"})
    assert await client.history() == ["rules", "6", "7"]
    client.requests.clear()
    await client.history()
    assert len(client.requests) == 1


async def test_a_conversation_has_a_size_limit(client, monkeypatch):
    monkeypatch.setattr(conversation, "MAX_BYTES", 2500)
    for letter in "abc":
        await client.add(user(letter * 1000))
    [error] = await client.ask("conversation.item.create", "error", item=user("d" * 3000))
    assert error["error"]["code"] == "conversation_full"
    assert await client.history() == ["b" * 1000, "c" * 1000]


async def test_items_are_placed_and_deleted_and_a_response_can_stay_out(client):
    for name, after in (("a", None), ("b", None), ("c", "a"), ("d", "root")):
        await client.add(user(name) | {"id": name}, previous_item_id=after)
    await client.ask("conversation.item.delete", "conversation.item.deleted", item_id="a")
    given = [{"type": "item_reference", "id": "b"}, user("aside")]
    await client.respond(conversation="none", input=given, instructions="Once", max_output_tokens=5)
    [request] = client.requests
    assert [message["content"] for message in request["messages"]] == ["Once", "b", "aside"]
    assert request["max_completion_tokens"] == 5
    assert await client.history() == ["d", "c", "b"]


def heard(**fields):
    return {"session": {"instructions": "Changed", "audio": {"input": fields}}}


@pytest.mark.parametrize(
    ("kind", "fields", "param"),
    [
        ("session.update", heard(transcription={"model": "w"}), "session.audio.input.transcription"),
        ("session.update", heard(format={"type": "audio/pcmu"}), "session.audio.input.format.type"),
        ("session.update", heard(turn_detection={"type": "semantic_vad"}), "session.audio.input.turn_detection.type"),
        ("session.update", heard(turn_detection={"threshold": 2}), "session.audio.input.turn_detection.threshold"),
        ("session.update", {"session": {"voice": "ethan"}}, "session.voice"),
        ("session.update", {"session": {"audio": {"output": {"voice": "alloy"}}}}, "session.audio.output.voice"),
        ("session.update", {"session": {"tools": [{"type": "mcp"}]}}, "session.tools[0].type"),
        ("response.create", {"response": {"prompt": {"id": "p"}}}, "response.prompt"),
        ("response.cancel", {}, "response_id"),
        ("input_audio_buffer.append", {"audio": "é"}, "audio"),
        ("input_audio_buffer.commit", {}, None),
        ("conversation.item.truncate", {"item_id": "gone"}, "item_id"),
        ("output_audio_buffer.clear", {}, "type"),
    ],
)
async def test_what_is_not_used_is_rejected_by_name_and_changes_nothing(client, kind, fields, param):
    error = (await client.ask(kind, "error", event_id="mine", **fields))[-1]["error"]
    assert (error["param"], error["event_id"], await client.history()) == (param, "mine", [])


def with_one_value_replaced(value):
    yield from [None, True, -1, 1.5, "", "x", "\ud800", [], [1], [{}], {}, {"type": []}]
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for replaced in with_one_value_replaced(value[key]):
            (copy := value.copy())[key] = replaced
            yield copy


async def test_no_malformed_event_ends_a_session(client):
    settings = default_settings() | {"tools": [tool := {"type": "function", "name": "f"}], "tool_choice": tool}
    item_id = (await client.respond())["output"][0]["id"]
    events = [
        {"type": "session.update", "session": settings},
        {"type": "response.create", "response": {"input": [user("a")], "tools": settings["tools"]}},
        {"type": "conversation.item.create", "item": user("a"), "previous_item_id": "root"},
        {"type": "conversation.item.truncate", "item_id": item_id, "content_index": 0, "audio_end_ms": 9},
        {"type": "input_audio_buffer.append", "audio": "AAAA"},
    ]
    for event in (malformed for valid in events for malformed in with_one_value_replaced(valid)):
        client.sent.put_nowait({"type": "websocket.receive", "text": json.dumps(event)})
    client.sent.put_nowait({"type": "websocket.receive", "text": '{"type": "input_audio_buffer.clear"}'})
    codes = set()
    while (event := json.loads((await asyncio.wait_for(client.received.get(), 10))["text"]))["type"][-7:] != "cleared":
        codes.add(event.get("error", {}).get("code"))
    assert "invalid_type" in codes
    assert "server_error" not in codes


def test_an_interrupted_response_gives_back_its_reservation_and_speech_uses_the_limit():
    meter = Meter(limit=100)
    assert meter.reserve("first", 10, 2048)[1] == 90
    meter.count_speech(30)
    assert meter.release() == ["first"]
    assert meter.reserve("second", 10, 2048)[1] == 60
