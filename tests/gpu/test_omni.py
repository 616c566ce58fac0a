"""NVFP4 Qwen3-Omni under vllm-omni with the recipe's own settings, through the gateway. It needs the whole GPU."""

import base64
import io
import wave

import anthropic

from serving.evaluation.server import Server, address_of
from testkit.checkpoints import random_models
from testkit.engines.random_stack import HOPPER_EXPERTS, needs_hopper, serving_random_weights

pytestmark = needs_hopper

HELLO = [{"role": "user", "content": "Hello"}]
# A random talker never decides to stop.
STAGE_LIMITS = [{"max_tokens": 8, "ignore_eos": True}, {"max_tokens": 30}, {"max_tokens": 65536, "temperature": 0}]
TOOL_CALL = 151657


def test_all_three_stages_answer_with_text_and_speech(tmp_path):
    with serving_random_weights("qwen3-omni", random_models.qwen3_omni(tmp_path)) as served:
        create = served.client.chat.completions.create
        text = create(model="qwen3-omni", messages=HELLO, modalities=["text"], max_tokens=8)
        assert text.usage.completion_tokens == 8
        assert text.choices[0].message.content
        body = {"sampling_params_list": STAGE_LIMITS, "speaker": "ethan"}
        spoken = create(model="qwen3-omni", messages=HELLO, modalities=["text", "audio"], extra_body=body, timeout=120)

        # The speech stages must finish even if the output is only a tool call.
        body["sampling_params_list"] = [STAGE_LIMITS[0] | {"allowed_token_ids": [TOOL_CALL]}, *STAGE_LIMITS[1:]]
        body["return_token_ids"] = True
        called = create(model="qwen3-omni", messages=HELLO, modalities=["text", "audio"], extra_body=body, timeout=120)
        assert set(called.choices[0].token_ids) == {TOOL_CALL}

        assert served.client.responses.create(model="qwen3-omni", input="Hello", max_output_tokens=8).output_text
        with anthropic.Anthropic(base_url=str(served.client.base_url.join("/")), api_key="none") as client:
            assert client.messages.create(model="qwen3-omni", messages=HELLO, max_tokens=8).content[0].text

        # A plain completion ends at the thinker, and must not crash the speech stages.
        [scored] = Server(address_of(str(served.client.base_url.join("/"))), model="qwen3-omni").score([[5, 6, 7, 8]])
        assert len(scored.logprobs) == 3
        body["sampling_params_list"] = STAGE_LIMITS
        again = create(model="qwen3-omni", messages=HELLO, modalities=["text", "audio"], extra_body=body, timeout=120)
        assert any(choice.message.audio for choice in again.choices)

    assert HOPPER_EXPERTS in served.log.read_text()
    (speech,) = (choice.message.audio for choice in spoken.choices if choice.message.audio)
    with wave.open(io.BytesIO(base64.b64decode(speech.data))) as sound:
        assert sound.getframerate() == 24000
        assert sound.getnframes() > 0
