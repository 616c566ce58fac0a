"""Checks that the model's output depends on its image or audio input."""

import base64
import io
import math
import random
import re
import secrets
import struct
import wave
import zlib
from typing import Any

from serving.evaluation.checks import CheckResult, EvalTarget
from serving.evaluation.responses import ChatLogprobs, MalformedResponseError
from serving.evaluation.server import CHAT, HttpStatusError, Server

_UNSUPPORTED_MODALITY = re.compile(
    r"not a multimodal model|At most 0 |Unsupported modality|not support.* (image|audio)|not have an audio tower", re.I
)
_IMAGE_SIZE, _SAMPLE_RATE = 224, 16000
# With a working encoder, a different input changes the log-probabilities far more than repeating a request does.
_MIN_CHANGE_OVER_NOISE, _MIN_CHANGE = 3, 0.01


def check_image(target: EvalTarget) -> CheckResult:
    red, blue = ({"type": "image_url", "image_url": {"url": _png(pixel)}} for pixel in (b"\xff\0\0", b"\0\0\xff"))
    return _depends_on(target.server, "image", red, blue, "What colour is this? Answer in one word.")


def check_audio(target: EvalTarget) -> CheckResult:
    rng = random.Random(0)
    tone = [math.sin(2 * math.pi * 440 * n / _SAMPLE_RATE) for n in range(_SAMPLE_RATE)]
    hiss = [rng.uniform(-1, 1) for _ in range(_SAMPLE_RATE)]
    one, other = ({"type": "input_audio", "input_audio": {"data": _wav(s), "format": "wav"}} for s in (tone, hiss))
    return _depends_on(target.server, "audio", one, other, "Is this a tone or a hiss? Answer in one word.")


def _depends_on(server: Server, kind: str, one: dict[str, Any], other: dict[str, Any], question: str) -> CheckResult:
    def top_logprobs(item: dict[str, Any]) -> list[dict[str, float]]:
        messages = [{"role": "user", "content": [item, {"type": "text", "text": question}]}]
        fields = {"max_tokens": 8, "logprobs": True, "top_logprobs": 5, "cache_salt": secrets.token_hex()}
        logprobs = server.chat(messages, ChatLogprobs, **fields)["choices"][0].get("logprobs")
        if not logprobs or not (positions := logprobs["content"]):
            raise MalformedResponseError(CHAT, "it lacks the log-probabilities that were asked for")
        return [{each["token"]: each["logprob"] for each in position["top_logprobs"]} for position in positions]

    try:
        first, again, second = top_logprobs(one), top_logprobs(one), top_logprobs(other)
    except HttpStatusError as error:
        if _UNSUPPORTED_MODALITY.search(error.message):
            return CheckResult("absent", f"The model does not accept {kind} input.")
        raise
    change, noise = _distance(first, second), _distance(first, again)
    if change <= _MIN_CHANGE:
        return CheckResult("fail", f"Two different {kind} inputs give the same tokens and log-probabilities.")
    if change <= _MIN_CHANGE_OVER_NOISE * noise:
        return CheckResult(
            "unknown", f"Another {kind} input changes the output by {change:.3f}, and a repeat by {noise:.3f}."
        )
    return CheckResult("pass", f"The output depends on the {kind} input.")


def _distance(one: list[dict[str, float]], other: list[dict[str, float]]) -> float:
    """Return the largest change in a top token's log-probability, up to where the two outputs diverge."""
    changes = [0.0]
    for a, b in zip(one, other, strict=False):
        changes += [abs(a.get(token, min(a.values())) - b.get(token, min(b.values()))) for token in a | b]
        if max(a, key=a.__getitem__) != max(b, key=b.__getitem__):
            break
    return max(changes)


def _png(pixel: bytes) -> str:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header, rows = (
        struct.pack(">IIBBBBB", _IMAGE_SIZE, _IMAGE_SIZE, 8, 2, 0, 0, 0),
        (b"\0" + pixel * _IMAGE_SIZE) * _IMAGE_SIZE,
    )
    file = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return "data:image/png;base64," + base64.b64encode(file).decode()


def _wav(samples: list[float]) -> str:
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, _SAMPLE_RATE, 0, "NONE", ""))
        writer.writeframes(struct.pack(f"<{len(samples)}h", *(round(sample * 10000) for sample in samples)))
    return base64.b64encode(file.getvalue()).decode()
