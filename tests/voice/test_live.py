"""Realtime sessions through the gateway, with vllm-omni's API server and the real VAD model."""

import asyncio
import base64
import io
import random
import re
import struct
import subprocess
import sys
import wave
from pathlib import Path

import openai
import pytest

from tests.gateway.harness import until

pytestmark = pytest.mark.slow

# "What is the weather in Oslo?", synthesized by eSpeak NG.
QUESTION_FILE = Path(__file__).parents[2] / "testkit" / "question.wav"
with wave.open(str(QUESTION_FILE)) as file:
    QUESTION = file.readframes(file.getnframes())
NOISE = struct.pack("<24000h", *(round(value) for value in map(random.Random(1).gauss, [0] * 24000, [300] * 24000)))
WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}}


@pytest.fixture
async def gateway(serve, omni):
    replica = {"replicas": [str(omni.base_url)]}
    keys = {"a": "sk-a", "small": {"key": "sk-small", "tokens_per_day": 100}}
    gateway = await serve(models={"m": replica, "qwen3-omni": replica}, keys=keys, key="sk-a")
    await gateway.wait_for_replicas("state", "serving", "serving")
    omni.post("/requests")
    return gateway


@pytest.fixture
async def connect(gateway, cleanup):
    async def open_session(key="sk-a", **settings):
        client = openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key=key)
        await cleanup.enter_async_context(client)
        session = await cleanup.enter_async_context(client.realtime.connect(model="m"))
        await session.session.update(session={"type": "realtime", **settings})
        await events_until(session, "session.updated")
        return session

    return open_session


async def say(session, audio):
    for at in range(0, len(audio), 960):
        await session.input_audio_buffer.append(audio=base64.b64encode(audio[at : at + 960]).decode())


async def events_until(session, kind):
    events = []
    async with asyncio.timeout(60):
        while not events or events[-1].type != kind:
            events.append(await session.recv())
            assert kind == "error" or events[-1].type != "error", events[-1]
    return events


def seconds_of(message):
    [part] = message["content"]
    with wave.open(io.BytesIO(base64.b64decode(part["input_audio"]["data"]))) as sound:
        return sound.getnframes() / sound.getframerate()


async def test_eight_sessions_end_their_turns_by_themselves_and_are_billed(gateway, connect, omni):
    async def converse():
        session = await connect(audio={"output": {"voice": "aiden"}})
        for _ in range(2):
            await say(session, NOISE + QUESTION + NOISE)
            events = await events_until(session, "response.done")
            audio = [base64.b64decode(event.delta) for event in events if event.type == "response.output_audio.delta"]
            assert memoryview(b"".join(audio)).cast("h").tolist() == [2**14] * 7 * 1920
            response = events[-1].response
            assert (response.status, response.output[0].content[0].transcript) == ("completed", "Hello.")
            assert (response.usage.total_tokens, response.usage.output_token_details.audio_tokens) == (49, 7)
        await session.close()

    await asyncio.gather(*(converse() for _ in range(8)))
    requests = omni.post("/requests").json()
    roles = sorted([message["role"] for message in request["messages"]] for request in requests)
    assert roles == [["user"]] * 8 + [["user", "assistant", "user"]] * 8
    for request in requests:
        assert request["speaker"] == ["aiden"]
        # The question, 0.3 s before it and the 0.5 s of silence that ends it.
        assert seconds_of(request["messages"][-1]) == pytest.approx(len(QUESTION) / 48000 + 0.8, abs=0.25)
    assert (await gateway.used())[:4] == [8, 16 * 40, 0, 16 * 9]
    assert await gateway.metric("time_to_first_audio_seconds_count") == 16


async def test_speech_interrupts_within_200_ms_of_it_and_stops_the_stages(connect, omni):
    session = await connect(instructions="endless")
    await say(session, QUESTION + NOISE)
    await events_until(session, "response.output_audio.delta")
    await say(session, NOISE + QUESTION[: 160 * 48])
    response = (await events_until(session, "response.done"))[-1].response
    assert (response.status, response.status_details.reason) == ("cancelled", "turn_detected")
    await until(lambda: omni.post("/requests").json())
    await session.conversation.item.truncate(item_id=response.output[0].id, content_index=0, audio_end_ms=0)
    assert (await session.recv()).type == "conversation.item.truncated"


async def test_a_client_that_leaves_stops_the_stages(connect, omni):
    session = await connect(instructions="endless")
    await session.response.create()
    await events_until(session, "response.output_audio.delta")
    await session.close()
    assert await until(lambda: omni.post("/requests").json())


async def test_a_tool_is_called_and_its_result_answered(connect, omni):
    session = await connect(tools=[WEATHER], tool_choice={"type": "function", "name": "weather"})
    await say(session, QUESTION + NOISE)
    message, call = (await events_until(session, "response.done"))[-1].response.output
    assert (message.content[0].transcript, call.name, call.arguments) == ("Hello.", "weather", '{"city": "Oslo"}')
    await session.conversation.item.create(
        item={"type": "function_call_output", "call_id": call.call_id, "output": "9"}
    )
    await session.response.create(response={"tool_choice": "auto", "output_modalities": ["text"]})
    assert (await events_until(session, "response.done"))[-1].response.output[0].content[0].text == "Hello."
    first, second = omni.post("/requests").json()
    _, said, result = second["messages"]
    assert (first["grammar"], second["grammar"], second["modalities"]) == (True, False, ["text"])
    assert (said["content"], said["tool_calls"][0]["id"]) == ("Hello.", result["tool_call_id"])


async def test_a_session_ends_when_its_keys_budget_is_spent(connect):
    session = await connect("sk-small", instructions="Talk")
    for _ in range(3):
        await session.response.create()
        await events_until(session, "response.done")
    await session.response.create()
    assert (await events_until(session, "error"))[-1].error.code == "budget_exceeded"


async def test_the_manuals_examples_run(gateway, tmp_path, pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "voice.md").read_text().replace("http://127.0.0.1:8000", gateway.url)
    (tmp_path / "question.wav").write_bytes(QUESTION_FILE.read_bytes())
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    script = "".join(examples).replace('"KEY"', '"sk-a"')
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert run.stdout.split() == ["Hello."] * 2, run.stderr
    for name in ("hello.wav", "answer.wav"):
        with wave.open(str(tmp_path / name)) as sound:
            assert (sound.getnframes(), sound.getframerate()) == (7 * 1920, 24000)


async def test_the_console_sends_speech_while_its_button_is_held_and_plays_the_answer(gateway, omni, page):
    await page.open(f"{gateway.url}/ui")
    await page.shows("sign-in", "needs an API key")
    await page.enter("key", "sk-a")
    await page.shows("model", "qwen3-omni")
    await page.run("""
        const start = AudioBufferSourceNode.prototype.start;
        window.played = [];
        AudioBufferSourceNode.prototype.start = function (when) {
            played.push([this.buffer.length, this.buffer.getChannelData(0)[0]]);
            start.call(this, when);
        };
    """)
    for turn in (1, 2):
        await page.hold("talk")
        await page.shows("talk", "Listening")
        await asyncio.sleep(1)
        await page.release()

        async def has_played(chunks=3 * turn):
            return len(await page.run("return played")) == chunks

        await until(has_played, 60)
    assert await page.run("return played") == [[1920, 0.5], [3840, 0.5], [7680, 0.5]] * 2
    assert re.fullmatch(r"(Speech, \d+\.\d sHello\.){2}", await page.text("messages"))
    first, second = omni.post("/requests").json()
    assert seconds_of(first["messages"][0]) > 0.5
    assert second["messages"][0] == first["messages"][0]
