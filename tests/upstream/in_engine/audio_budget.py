"""How many clips of one length fit in a request's budget for decoded media, by their number of channels."""

import base64
import io
import os
import wave
from unittest import mock

from vllm.multimodal.media import MediaConnector
from vllm.multimodal.media.base import MediaDecodedBudget

SAMPLES = 8000
BUDGET = int(20.5 * SAMPLES * 4)  # samples decode to float32
VARIABLE = "VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES"


def _silence(channels):
    with wave.open(file := io.BytesIO(), "wb") as clip:
        clip.setparams((channels, 2, 16000, SAMPLES, "NONE", ""))
        clip.writeframes(bytes(2 * channels * SAMPLES))
    return "data:audio/wav;base64," + base64.b64encode(file.getvalue()).decode()


def _clips_accepted(channels):
    connector, url = MediaConnector(decoded_budget=MediaDecodedBudget()), _silence(channels)
    for count in range(100):
        try:
            connector.fetch_audio(url)
        except ValueError as error:
            if VARIABLE not in str(error):
                raise
            return count
    return None


def observe(_):
    with mock.patch.dict(os.environ, {VARIABLE: str(BUDGET)}):
        return {channels: _clips_accepted(channels) for channels in (1, 8)}
