"""Streams speech from a chat server, and times its audio as a listener would hear it."""

import asyncio
import json
import random
import statistics
import string
import time
from dataclasses import dataclass

import aiohttp

FRAME_SECONDS = 0.08
# With the chat template, the test checkpoints' tokenizer makes 100 tokens of these.
PROMPT_CHARACTERS = 92
# Five to fifteen seconds of speech, at four text tokens a second.
FRAMES, FRAMES_PER_TOKEN = (60, 190), 3.125
# vllm-omni's defaults. A request that sets the talker's length replaces them all.
TALKER = {"temperature": 0.9, "top_k": 50, "repetition_penalty": 1.05, "seed": 42, "stop_token_ids": [2150]}


@dataclass(frozen=True)
class Reply:
    chunks: list
    """Each chunk's arrival, in seconds after the request, and its seconds of audio."""

    @property
    def first_audio(self):
        return self.chunks[0][0]

    @property
    def audio_seconds(self):
        return sum(seconds for _, seconds in self.chunks)

    @property
    def seconds_per_frame(self):
        later_frames = (self.audio_seconds - self.chunks[0][1]) / FRAME_SECONDS
        return (self.chunks[-1][0] - self.first_audio) / later_frames

    @property
    def stalled_seconds(self):
        """How long a player that starts with the first chunk, and has no buffer, is silent."""
        played_until = self.first_audio
        for arrival, seconds in self.chunks:
            played_until = max(played_until, arrival) + seconds
        return round(played_until - self.first_audio - self.audio_seconds, 6)


def request(model, rng):
    frames, prompt = rng.randint(*FRAMES), "".join(rng.choices(string.ascii_lowercase, k=PROMPT_CHARACTERS))
    thinker = {"max_tokens": round(frames / FRAMES_PER_TOKEN), "ignore_eos": True, "temperature": 0}
    return frames, {
        "model": model,
        "messages": [{"role": "user", "content": prompt}],
        "modalities": ["text", "audio"],
        "audio": {"format": "pcm16"},
        "stream": True,
        "sampling_params_list": [thinker, TALKER | {"max_tokens": frames, "detokenize": False}],
    }


async def speak(session, url, frames, body):
    start, chunks = time.perf_counter(), []
    async with session.post(f"{url}/v1/chat/completions", json=body) as response:
        if response.status != 200:
            raise ValueError(f"HTTP {response.status}: {await response.text()}")
        async for line in response.content:
            if "error" in (event := json.loads(line[6:]) if line.startswith(b"data: {") else {}):
                raise ValueError(event["error"])
            for choice in event.get("choices", ()):
                if (audio := choice.get("audio_metadata")) and audio["frame_count"]:
                    chunks.append((time.perf_counter() - start, audio["frame_count"] / audio["sample_rate_hz"]))
    reply = Reply(chunks)
    if abs(reply.audio_seconds / FRAME_SECONDS - frames) > 1.5:
        raise ValueError(f"{frames} frames were asked for, and {reply.audio_seconds:.2f} s came.")
    return reply


async def _run(url, model, streams, replies_each, seed):
    async def stream(number):
        rng = random.Random(f"{seed} {number}")
        return [await speak(session, url, *request(model, rng)) for _ in range(replies_each)]

    async with aiohttp.ClientSession(read_bufsize=2**22, timeout=aiohttp.ClientTimeout(180)) as session:
        start = time.perf_counter()
        replies = [reply for each in await asyncio.gather(*map(stream, range(streams))) for reply in each]
        return replies, time.perf_counter() - start


def measure(url, model, streams, replies_each, seed):
    """All streams start at once, and each sends its next request when its last has ended."""
    replies, seconds = asyncio.run(_run(url, model, streams, replies_each, seed))
    first_audio = sorted(1000 * reply.first_audio for reply in replies)
    return {
        "first audio, ms": round(statistics.median(first_audio), 1),
        "first audio p90, ms": round(first_audio[len(replies) * 9 // 10], 1),
        "ms per frame": round(1000 * statistics.median(reply.seconds_per_frame for reply in replies), 2),
        "audio seconds per second": round(sum(reply.audio_seconds for reply in replies) / seconds, 1),
        "replies": len(replies),
        "stalled replies": sum(reply.stalled_seconds > 0 for reply in replies),
        "longest stall, ms": round(1000 * max(reply.stalled_seconds for reply in replies)),
    }
