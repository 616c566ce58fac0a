"""The speech check against a fake server with injected faults, and the reference's speech."""

import pytest

from serving.catalog.references import load_reference
from serving.errors import CouldNotTellError, UsageError
from serving.evaluation.checks.speech import check_speech
from tests.evaluation.fake_speech import DEMO_REFERENCE, FRAMES, audio_of, spoken, write_reference

STAGES = ["talker", "predictor", "code2wav"]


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
