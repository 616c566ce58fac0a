"""Makes the server speak the reference's codes, and compares each speech stage with float32."""

import math
import re
import struct
from typing import Annotated, NotRequired, TypedDict

from msgspec import Meta

from serving.catalog.references import PERCENTILE, Spoken, TokenScores, Utterance, compare_scores, noise_floor
from serving.errors import CouldNotTellError
from serving.evaluation.checks import CheckResult, EvalTarget, Measure, result_from_measures
from serving.evaluation.limits import audio_error_limit, error_limits
from serving.evaluation.responses import NonEmpty, TokenId
from serving.evaluation.server import HttpStatusError, Server
from serving.gateway.api.scoring import Logprob
from serving.messages.reference import SAMPLE_STRIDE

_SPOKEN = {"modalities": ["text", "audio"]}
_GROUPS = 16
_Frames = Annotated[list[NonEmpty[Logprob]], Meta(max_length=4096)]


class _Audio(TypedDict):
    data: bytes
    logprobs: NotRequired[_Frames]
    top_codes: NotRequired[list[NonEmpty[TokenId]]]


class _Message(TypedDict):
    audio: NotRequired[_Audio | None]


class _Choice(TypedDict):
    message: _Message


class _Response(TypedDict):
    choices: NonEmpty[_Choice]


def _speak(server: Server, prompt: str, **fields: object) -> _Audio | None:
    choices = server.chat([{"role": "user", "content": prompt}], _Response, **_SPOKEN, **fields)["choices"]
    return next(filter(None, (choice["message"].get("audio") for choice in choices)), None)


def _offers_speech(server: Server) -> bool:
    try:
        return _speak(server, "Hello", max_tokens=2, speech_codes=[[0] * _GROUPS]) is not None
    except HttpStatusError as error:
        if error.status == 400 and "V2 model runner" in error.message:
            return True
        if error.status == 400 and re.search("speech_codes|modalities", error.message):
            return False
        raise


def _served(server: Server, utterance: Utterance) -> Spoken | None:
    """Returns None unless the response has every frame and every sample."""
    reply = {"allowed_token_ids": [utterance.reply_token], "max_tokens": utterance.reply_length}
    voice = {"voice": utterance.voice, "format": "pcm16"}
    if (audio := _speak(server, utterance.prompt, audio=voice, speech_codes=utterance.codes, **reply)) is None:
        return None
    if "logprobs" not in audio or "top_codes" not in audio:
        raise CouldNotTellError("The server ignores `speech_codes`, which only Patchbay's engine reads.")
    data, logprobs, top = audio["data"], audio["logprobs"], audio["top_codes"]
    samples = struct.unpack_from(f"<{len(data) // 2}h", data)[::SAMPLE_STRIDE]
    shapes = ([*map(len, frames)] for frames in (logprobs, top))
    if len(samples) != len(utterance.exact.samples) or any(each != [*map(len, utterance.codes)] for each in shapes):
        return None

    def scores(groups: slice) -> TokenScores:
        return TokenScores(
            logprobs=tuple(value for frame in logprobs for value in frame[groups]),
            top=tuple(code for frame in top for code in frame[groups]),
        )

    return Spoken(talker=scores(slice(1)), predictor=scores(slice(1, None)), samples=samples)


def _audio_error(exact: list[Spoken], other: list[Spoken]) -> float:
    """The RMS of the difference, over that of the signal."""
    one, two = ([sample for spoken in each for sample in spoken.samples] for each in (exact, other))
    return math.dist(one, two) / max(math.hypot(*one), 1)


def check_speech(target: EvalTarget) -> CheckResult:
    if not (utterances := target.reference.speech if target.reference else ()):
        if _offers_speech(target.server):
            raise CouldNotTellError("It needs a reference with speech: see `patchbay reference`.")
        return CheckResult("absent", "The model does not speak.")
    served = []
    for utterance in utterances:
        if (spoken := _served(target.server, utterance)) is None:
            return CheckResult("fail", "The speech is missing, or has the wrong length.")
        served.append(spoken)
    exact, rounded, measures = [each.exact for each in utterances], [each.rounded for each in utterances], []
    for stage in ("talker", "predictor"):
        pairs, floor_pairs = (
            [(getattr(a, stage), getattr(b, stage)) for a, b in zip(exact, others, strict=True)]
            for others in (served, rounded)
        )
        errors, floor = compare_scores(pairs), noise_floor(floor_pairs)
        limits = error_limits(floor)
        measures += [
            Measure(f"{stage}, mean error", errors.mean, floor.mean, limits.mean),
            Measure(f"{stage}, {PERCENTILE}th percentile", errors.high, floor.high, limits.high),
        ]
    audio_floor = _audio_error(exact, rounded)
    limit = audio_error_limit(audio_floor)
    measures.append(Measure("code2wav, relative error", _audio_error(exact, served), audio_floor, limit))
    return result_from_measures(f"Scored {sum(len(each.codes) for each in utterances)} frames of speech.", measures)
