"""NVFP4 Qwen3-Omni under vllm-omni on a real GPU, through the gateway."""

import base64
import io
import re
import wave

from tests.gpu import random_models
from tests.gpu.random_stack import needs_hopper, serving_random_weights

pytestmark = needs_hopper

HELLO = [{"role": "user", "content": "Hello"}]
# A random talker never decides to stop.
STAGE_LIMITS = [{"max_tokens": 8, "ignore_eos": True}, {"max_tokens": 30}, {"max_tokens": 65536, "temperature": 0}]


def test_all_three_stages_answer_with_text_and_speech(tmp_path):
    flags = ["--enforce-eager", "--gpu-memory-utilization", "0.1", "--kv-cache-memory-bytes", "4G"]
    with serving_random_weights("qwen3-omni", random_models.qwen3_omni(tmp_path), *flags) as served:
        create = served.client.chat.completions.create
        text = create(model="qwen3-omni", messages=HELLO, modalities=["text"], max_tokens=8)
        assert text.usage.completion_tokens == 8
        assert text.choices[0].message.content
        body = {"sampling_params_list": STAGE_LIMITS, "speaker": "ethan"}
        spoken = create(model="qwen3-omni", messages=HELLO, modalities=["text", "audio"], extra_body=body, timeout=120)

    assert re.search(r"Using 'PLUGIN' NvFp4 MoE backend", served.log.read_text())
    (speech,) = (choice.message.audio for choice in spoken.choices if choice.message.audio)
    with wave.open(io.BytesIO(base64.b64decode(speech.data))) as sound:
        assert sound.getframerate() == 24000
        assert sound.getnframes() > 0
