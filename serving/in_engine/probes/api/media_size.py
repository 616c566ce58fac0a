"""Whether the memory that a request's media decode to is limited."""

import asyncio
import base64
import io
import tempfile
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from serving.in_engine.probes import ProbeFinding, check_cases, import_or_skip, probe

_SIDE, _FRAMES = 128, 4
# Each item below decodes to between a third of this and a quarter.
_LIMIT = 14 * _SIDE**2


def _image() -> tuple[str, bytes]:
    file = io.BytesIO()
    import_or_skip("PIL.Image").new("RGB", (_SIDE, _SIDE)).save(file, "PNG")
    return "image/png", file.getvalue()


def _audio() -> tuple[str, bytes]:
    import_or_skip("soundfile")
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 16_000, 0, "NONE", ""))
        writer.writeframes(bytes(2 * _SIDE**2))
    return "audio/wav", file.getvalue()


def _video() -> tuple[str, bytes]:
    cv2, numpy = import_or_skip("cv2"), import_or_skip("numpy")
    width, height = _SIDE // 2, 5 * _SIDE // 8
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "video.mp4")
        writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"mp4v"), 1, (width, height))
        for _ in range(_FRAMES):
            writer.write(numpy.zeros((height, width, 3), "uint8"))
        writer.release()
        return "video/mp4", path.read_bytes()


@probe("media-decode-total", "A request's media can decode to any size in total")
def media_decode_total() -> ProbeFinding:
    cases = {"images": ("image", _image), "audio": ("audio", _audio), "video": ("video", _video)}
    return check_cases(_check_total, cases, "the total is limited")


def _check_total(modality: str, make: Callable[[], tuple[str, bytes]]) -> str | None:
    chat = import_or_skip("vllm.renderers.chat_utils")
    from vllm import envs

    media_type, data = make()
    url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"

    async def load(messages: int) -> list[Any]:
        config = mock.Mock(allowed_local_media_path="", allowed_media_domains=None, multimodal_config=None)
        request = chat.AsyncMultiModalItemTracker(config)
        connectors = [request.create_parser()._connector for _ in range(messages)]
        loads = (getattr(connector, f"fetch_{modality}_async")(url) for connector in connectors)
        return [each for each in await asyncio.gather(*loads, return_exceptions=True) if isinstance(each, Exception)]

    with mock.patch.object(envs, "VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES", _LIMIT, create=True):
        rejected = asyncio.run(load(8))
        # The next request has a budget of its own.
        if errors := asyncio.run(load(2)):
            raise errors[0]
    return None if rejected else "eight items of a quarter of the limit were all decoded"
