"""A session's audio, which is 16-bit mono PCM at 24 kHz in both directions."""

import base64
import io
import wave

from serving.plugins.apis.fields import Json, RequestError, child, string

RATE = 24_000
FORMAT = {"type": "audio/pcm", "rate": RATE}
BYTES_PER_MS = 2 * RATE // 1000


def decode_audio(owner: Json, path: str) -> bytes:
    where = child(path, "audio")
    try:
        return base64.b64decode(string(owner, path, "audio"), validate=True)
    except ValueError:
        raise RequestError(where, f"'{where}' is not base64.", "invalid_value") from None


def chat_part(audio: bytes) -> Json:
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes(audio[: len(audio) & ~1])
    return {"type": "input_audio", "input_audio": {"format": "wav", "data": base64.b64encode(file.getvalue()).decode()}}
