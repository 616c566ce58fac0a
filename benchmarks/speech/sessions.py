"""Holds realtime sessions with the `openai` SDK, which speak in real time and interrupt each answer."""

import asyncio
import base64
import random
import time
import wave
from pathlib import Path

import openai

QUESTION = Path(__file__).parents[2] / "testkit" / "question.wav"
PACKET_SECONDS, BYTES_PER_SECOND = 0.02, 48000
PACKET_BYTES = round(PACKET_SECONDS * BYTES_PER_SECOND)
TURNS = 3


async def _say(session, audio):
    """Sends each packet when its last sample would have been recorded."""
    start = time.perf_counter()
    for end in range(PACKET_BYTES, len(audio) + 1, PACKET_BYTES):
        await asyncio.sleep(start + end / BYTES_PER_SECOND - time.perf_counter())
        await session.input_audio_buffer.append(audio=base64.b64encode(audio[end - PACKET_BYTES : end]).decode())


async def _converse(client, model, question, delay):
    """Returns the seconds from each detected end of a turn to first audio, and from each interruption to the cancel."""
    first_audio, interruptions, stopped_at, interrupted_at = [], [], None, None
    answering = asyncio.Event()

    async def listen():
        nonlocal stopped_at
        async for event in session:
            if event.type == "error":
                raise ValueError(event.error.message)
            if event.type == "input_audio_buffer.speech_stopped":
                stopped_at = time.perf_counter()
            elif event.type == "response.output_audio.delta" and stopped_at:
                first_audio.append(time.perf_counter() - stopped_at)
                stopped_at = None
                answering.set()
            elif event.type == "response.done":
                if event.response.status != "cancelled":
                    raise ValueError(f"A response was {event.response.status} before it was interrupted.")
                interruptions.append(time.perf_counter() - interrupted_at)

    await asyncio.sleep(delay)
    async with client.realtime.connect(model=model) as session, asyncio.timeout(120), asyncio.TaskGroup() as tasks:
        listener = tasks.create_task(listen())
        for _ in range(TURNS):
            answering.clear()
            interrupted_at = time.perf_counter()
            await _say(session, question + bytes(BYTES_PER_SECOND))
            await answering.wait()
        listener.cancel()
    if (len(first_audio), len(interruptions)) != (TURNS, TURNS - 1):
        raise ValueError(f"{TURNS} turns had {len(first_audio)} answers and {len(interruptions)} interruptions.")
    return first_audio, interruptions


async def _run(url, model, sessions):
    with wave.open(str(QUESTION)) as file:
        question = file.readframes(file.getnframes())
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as client:
        delays = [random.Random(number).random() for number in range(sessions)]
        return await asyncio.gather(*(_converse(client, model, question, delay) for delay in delays))


def measure(url, model, sessions):
    first_audio, interruptions = zip(*asyncio.run(_run(url, model, sessions)), strict=True)
    found = {"first audio after a turn, ms": first_audio, "cancelled after speech begins, ms": interruptions}
    return {name: sorted(round(1000 * seconds) for each in lists for seconds in each) for name, lists in found.items()}
