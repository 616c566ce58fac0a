"""Qwen3-Omni's chat route behaves as OpenAI's does. The stages need a GPU, so they are fakes."""

import base64
import io
import json
import wave

import pytest
from openai.types.chat import ChatCompletion

pytestmark = pytest.mark.slow

FRAMES, SAMPLES = 7, 7 * 1920
SPEECH = {"modalities": ["text", "audio"]}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
EARLIER = {"role": "assistant", "content": None, "audio": {"id": "audio_1"}}
REJECTED = {
    "n": {"n": 2},
    "use_beam_search": {"use_beam_search": True},
    "instructions": {"instructions": "Whisper"},
    "modalities": {"modalities": ["image"]},
    "audio": {"audio": {"voice": "ethan"}},
    "audio.voice": SPEECH | {"audio": {"voice": "alloy"}},
    "audio.speed": SPEECH | {"audio": {"speed": 2}},
    "audio.format": SPEECH | STREAM | {"audio": {"format": "wav"}},
    "speaker": SPEECH | {"audio": {"voice": "ethan"}, "speaker": "aiden"},
    "messages[0].audio": {"messages": [EARLIER]},
}
REQUESTS = {
    "plain": STREAM,
    "whole": SPEECH | {"audio": {"voice": "Aiden", "format": "wav"}},
    "alone": {"modalities": ["audio"], "speaker": "ethan"},
    "streamed": SPEECH | STREAM | {"audio": {"voice": "ethan", "format": "pcm16"}},
    "streamed-alone": {"modalities": ["audio"], "stream": True},
    "stages": {
        "sampling_params_list": [{"max_tokens": 9, "ignore_eos": True}],
        "max_completion_tokens": 5,
        "response_format": {"type": "json_object"},
    },
    "follow-up": {"messages": [EARLIER | {"audio": {"id": "audio_1", "transcript": "Hello."}}]},
    **{f"rejected-{number}": fields for number, fields in enumerate(REJECTED.values())},
}


@pytest.fixture(scope="module")
def answers(omni):
    def ask(name, fields):
        body = {"model": "m", "messages": [{"role": "user", "content": "Go"}]} | fields
        response = omni.post("/v1/chat/completions", json=body, headers={"x-patchbay-usage-id": name})
        return {
            "status": response.status_code,
            "body": response.text,
            "given": next(iter(omni.post("/requests").json()), {}),
            "metered": omni.get(f"/patchbay/usage/{name}?wait=5").json().get("output_tokens"),
        }

    omni.post("/requests")
    return {name: ask(name, fields) for name, fields in REQUESTS.items()}


def chunks_of(answer):
    *events, done = answer["body"].strip().split("\n\n")
    assert done == "data: [DONE]", answer
    return [json.loads(event.removeprefix("data: ")) for event in events]


def deltas_of(answer):
    return [choice["delta"] for chunk in chunks_of(answer) for choice in chunk["choices"]]


def test_a_request_that_names_no_modality_gets_only_words(answers):
    assert answers["plain"]["given"]["modalities"] == ["text"]
    assert "".join(delta.get("content", "") for delta in deltas_of(answers["plain"])) == "Hello."


@pytest.mark.parametrize(("name", "voice", "content"), [("whole", "aiden", "Hello."), ("alone", "ethan", None)])
def test_speech_has_its_voice_transcript_and_usage(answers, name, voice, content):
    response = ChatCompletion.model_validate_json(answers[name]["body"])
    [message] = (choice.message for choice in response.choices)
    assert (answers[name]["given"]["speaker"], message.content, message.audio.transcript) == (
        [voice],
        content,
        "Hello.",
    )
    with wave.open(io.BytesIO(base64.b64decode(message.audio.data))) as sound:
        assert sound.getnframes() == SAMPLES
    usage = response.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (40, 2 + FRAMES, 42 + FRAMES)
    # The fake thinker's own tokens do not reach the meter.
    assert usage.completion_tokens_details.audio_tokens == answers[name]["metered"] == FRAMES


@pytest.mark.parametrize(("name", "content"), [("streamed", "Hello."), ("streamed-alone", "")])
def test_streamed_speech_is_pcm_in_the_audio_delta(answers, name, content):
    deltas = deltas_of(answers[name])
    audio = [delta["audio"] for delta in deltas if "audio" in delta]
    assert "".join(delta.get("content", "") for delta in deltas) == content
    assert "".join(part.get("transcript", "") for part in audio) == "Hello."
    pcm = b"".join(base64.b64decode(part.get("data", "")) for part in audio)
    assert memoryview(pcm).cast("h").tolist() == [2**14] * SAMPLES
    assert len({part["id"] for part in audio}) == 1
    assert ["expires_at" in part for part in audio] == [False] * (len(audio) - 1) + [True]
    assert answers[name]["metered"] == FRAMES


def test_a_stream_reports_usage_once_and_only_when_asked(answers):
    [usage] = (chunk["usage"] for chunk in chunks_of(answers["streamed"]) if chunk.get("usage"))
    assert (usage["completion_tokens"], usage["completion_tokens_details"]["audio_tokens"]) == (2 + FRAMES, FRAMES)
    assert not any(chunk.get("usage") for chunk in chunks_of(answers["streamed-alone"]))


def test_a_requests_fields_apply_on_top_of_its_stage_parameters(answers):
    given = answers["stages"]["given"]
    assert (given["max_tokens"], given["ignore_eos"], given["grammar"]) == (5, True, True)


def test_earlier_speech_is_read_as_its_transcript(answers):
    [message] = answers["follow-up"]["given"]["messages"]
    assert (message["content"], "audio" in message) == ("Hello.", False)


@pytest.mark.parametrize(("number", "param"), list(enumerate(REJECTED)))
def test_what_cannot_be_honoured_is_rejected_by_name(answers, number, param):
    answer = answers[f"rejected-{number}"]
    assert (answer["status"], json.loads(answer["body"])["error"]["param"], answer["given"]) == (400, param, {})
