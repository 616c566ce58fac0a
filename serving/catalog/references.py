"""The reference file: expected log-probabilities of fixed texts, and the noise floor that rounding alone causes."""

import json
import math
import statistics
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, NonNegativeInt, ValidationError, model_validator

from serving.errors import UsageError

# Format 2 adds `speech`. A reference without speech is written as format 1, which older releases read too.
FORMAT = 2
PERCENTILE = 98
# Error limits are multiples of the noise floor, so it must not be zero.
_MIN_NOISE_FLOOR = 0.002
_MAX_FILE_BYTES = 2**24

TokenIds = Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class TokenScores(_Record):
    """The log-probability of each of a text's last tokens, and the top-1 token at each of those positions."""

    logprobs: tuple[FiniteFloat, ...]
    top: TokenIds


class ErrorStats(NamedTuple):
    """The mean and the PERCENTILE-th percentile of absolute log-probability differences."""

    mean: float
    high: float
    disagreement: float
    """The fraction of positions whose top-1 tokens differ."""


def logprob_diffs(pairs: Iterable[tuple[TokenScores, TokenScores]]) -> list[float]:
    return [abs(one - other) for a, b in pairs for one, other in zip(a.logprobs, b.logprobs, strict=True)]


def compare_scores(pairs: list[tuple[TokenScores, TokenScores]]) -> ErrorStats:
    ordered = sorted(logprob_diffs(pairs))
    differing = sum(one != other for a, b in pairs for one, other in zip(a.top, b.top, strict=True))
    return ErrorStats(statistics.fmean(ordered), ordered[len(ordered) * PERCENTILE // 100], differing / len(ordered))


class ReferenceText(_Record):
    """A text, scored in full precision and with the target GPU's rounding simulated."""

    ids: TokenIds
    text: str
    exact: TokenScores
    rounded: TokenScores

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        lengths = {len(values) for scores in (self.exact, self.rounded) for values in (scores.logprobs, scores.top)}
        if len(lengths) > 1 or lengths.pop() >= len(self.ids):
            raise ValueError("the scores do not match the tokens")
        return self


def noise_floor(exact_and_rounded: list[tuple[TokenScores, TokenScores]]) -> ErrorStats:
    floor = compare_scores(exact_and_rounded)
    return floor._replace(mean=max(floor.mean, _MIN_NOISE_FLOOR), high=max(floor.high, 5 * _MIN_NOISE_FLOOR))


def noise_floor_of(passages: Iterable[ReferenceText]) -> ErrorStats:
    return noise_floor([(passage.exact, passage.rounded) for passage in passages])


class Spoken(_Record):
    """The scores of each frame's first code and of its others, and some of the audio's 16-bit samples."""

    talker: TokenScores
    predictor: TokenScores
    samples: tuple[Annotated[int, Field(ge=-(2**15), le=2**15)], ...] = Field(min_length=1)


class Utterance(_Record):
    """Fixed codes for a reply that repeats one token, scored in float32 and in BF16."""

    prompt: str
    voice: str
    reply_token: NonNegativeInt
    reply_length: int = Field(gt=0)
    codes: tuple[TokenIds, ...] = Field(min_length=1)
    exact: Spoken
    rounded: Spoken

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        frames = len(self.codes)
        rest = sum(map(len, self.codes)) - frames
        for each in (self.exact, self.rounded):
            lists = each.talker.logprobs, each.talker.top, each.predictor.logprobs, each.predictor.top, each.samples
            if [*map(len, lists)] != [frames, frames, rest, rest, len(self.exact.samples)]:
                raise ValueError("the scores do not match the codes")
        return self


class RenderedChat(_Record):
    """A conversation, and the token ids that its chat template may render it to."""

    name: str
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None
    renderings: tuple[TokenIds, ...] = Field(min_length=1)


class Reference(_Record):
    format: Literal[1, 2]
    checkpoint: str
    revision: str | None
    gpu: str
    fp8_cache: bool
    fp8_prefill: bool = False
    noisier_switches: tuple[str, ...] = ()
    """Contains "1" if a correct server with PATCHBAY_FP8_PREFILL=1 exceeds this noise floor."""
    transformers: str
    weakening: float = Field(gt=0, lt=1)
    weakened_error: FiniteFloat
    """The mean error with the middle layer's output reduced by the fraction `weakening`, and no rounding."""
    texts: tuple[ReferenceText, ...] = Field(min_length=1)
    long: ReferenceText
    conversations: tuple[RenderedChat, ...]
    speech: tuple[Utterance, ...] = ()

    @cached_property
    def floor(self) -> ErrorStats:
        return noise_floor_of(self.texts)

    @property
    def target(self) -> str:
        uses = ["an FP8 cache"] * self.fp8_cache + ["FP8 prefill"] * self.fp8_prefill
        return f"{self.gpu} with {' and '.join(uses)}" if uses else self.gpu

    def weakening_seen_at(self, limit: float) -> float:
        """Return the weakening at which the mean error reaches `limit`. It adds to rounding error in quadrature."""
        return self.weakening * math.sqrt(limit**2 - self.floor.mean**2) / max(self.weakened_error, 1e-9)


def load_reference(path: Path) -> Reference:
    remedy = "Make it again with `patchbay reference`."
    try:
        with path.open("rb") as file:
            data = json.loads(file.read(_MAX_FILE_BYTES))
        if isinstance(data, dict) and type(number := data.get("format")) is int and number > FORMAT:
            raise UsageError(f"{path} has format {number}, and this Patchbay reads {FORMAT}. Upgrade Patchbay.")
        return Reference.model_validate(data)
    except OSError as error:
        raise UsageError(f"Cannot read the reference {path}: {error.strerror}.") from None
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the top"
        raise UsageError(f"{path} is damaged or is no reference (at {place}: {first['msg']}). {remedy}") from None
    except (ValueError, RecursionError):
        raise UsageError(f"{path} is damaged or is no reference: it is not whole JSON. {remedy}") from None
