"""The speech check against a fake server with injected faults, and the reference's speech."""

import base64
import json
import random
import struct

import pytest

from serving.catalog.recipes import load_recipe
from serving.catalog.references import load_reference
from serving.errors import CouldNotTellError, UsageError
from serving.evaluation.checks.speech import check_speech
from serving.messages.reference import SAMPLE_STRIDE

DEMO_REFERENCE = load_recipe("demo").reference
FRAMES, GROUPS, SAMPLES = 60, 16, 200
STAGES = ["talker", "predictor", "code2wav"]


def spoken(seed, talker=0, predictor=0, code2wav=0):
    """The same speech for every seed, but for noise of these sizes."""
    signal, noise = random.Random(0), random.Random(seed)

    def scores(count, error):
        return {
            "logprobs": [signal.uniform(-9, -3) + noise.gauss(0, 0.02 * error) for _ in range(count)],
            "top": [0] * count,
        }

    return {
        "talker": scores(FRAMES, talker),
        "predictor": scores(FRAMES * (GROUPS - 1), predictor),
        "samples": [round(signal.gauss(0, 3000) + noise.gauss(0, 90 * code2wav)) for _ in range(SAMPLES)],
    }


def write_reference(folder, frames=FRAMES):
    utterance = {"prompt": "Hi", "voice": "ethan", "reply_token": 1, "reply_length": 2}
    utterance |= {"codes": [[0] * GROUPS] * frames, "exact": spoken(0), "rounded": spoken(1, 1, 1, 1)}
    path = folder / "reference.json"
    path.write_text(json.dumps(json.loads(DEMO_REFERENCE.read_text()) | {"format": 2, "speech": [utterance]}))
    return path


def audio_of(speech):
    rest = iter(speech["predictor"]["logprobs"])
    samples = [sample for sample in speech["samples"] for _ in range(SAMPLE_STRIDE)]
    return {
        "data": base64.b64encode(struct.pack(f"<{len(samples)}h", *samples)).decode(),
        "logprobs": [[first, *(next(rest) for _ in range(GROUPS - 1))] for first in speech["talker"]["logprobs"]],
        "top_codes": [[0] * GROUPS] * FRAMES,
    }


@pytest.fixture
def check(fake_target, tmp_path):
    def run(audio, path=None):
        reference = load_reference(path or write_reference(tmp_path))
        return check_speech(fake_target(lambda *_: {"choices": [{"message": {"audio": audio}}]}, reference=reference))

    return run


@pytest.mark.parametrize("faulty", [None, *STAGES])
def test_only_the_faulty_stage_exceeds_its_limit(check, faulty):
    result = check(audio_of(spoken(2, *(4 if stage == faulty else 1 for stage in STAGES))))
    exceeded = {measure.name.split(",")[0] for measure in result.measures if measure.value > measure.limit}
    assert (result.outcome, exceeded) == (("fail", {faulty}) if faulty else ("pass", set()))


@pytest.mark.parametrize("field", ["data", "logprobs", "top_codes", None])
def test_speech_that_is_short_or_missing_fails(check, field):
    audio = audio_of(spoken(0))
    result = check(field and audio | {field: audio[field][:40]})
    assert (result.outcome, result.summary) == ("fail", "The speech is missing, or has the wrong length.")


def test_a_server_that_speaks_freely_is_not_judged(check):
    with pytest.raises(CouldNotTellError, match="ignores `speech_codes`"):
        check({"data": audio_of(spoken(0))["data"]})


def test_a_reference_without_speech_is_enough_only_for_a_model_that_does_not_speak(check):
    assert check(None, DEMO_REFERENCE).outcome == "absent"
    with pytest.raises(CouldNotTellError, match="needs a reference with speech"):
        check(audio_of(spoken(0)), DEMO_REFERENCE)


def test_a_reference_whose_scores_do_not_match_its_codes_is_rejected(tmp_path):
    with pytest.raises(UsageError, match="do not match the codes"):
        load_reference(write_reference(tmp_path, FRAMES + 1))
