"""A reference: what a right server says of fixed texts, and how far rounding alone takes it from that."""

import json
import math
import statistics
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, NonNegativeInt, ValidationError, model_validator

from serving.errors import UsageError

FORMAT = 1
PERCENTILE = 98
# A limit is a multiple of the floor, and must not be zero.
_LEAST_FLOOR = 0.002
_LARGEST_FILE = 2**24

TokenIds = Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class TokenScores(_Record):
    """For each of a text's last tokens, its log-probability and the token that was likeliest in its place."""

    logprobs: tuple[FiniteFloat, ...]
    top: TokenIds


class ErrorStats(NamedTuple):
    mean: float
    high: float
    disagreement: float
    """The share of places with another likeliest token."""


def logprob_diffs(pairs: Iterable[tuple[TokenScores, TokenScores]]) -> list[float]:
    return [abs(one - other) for a, b in pairs for one, other in zip(a.logprobs, b.logprobs, strict=True)]


def compare_scores(pairs: list[tuple[TokenScores, TokenScores]]) -> ErrorStats:
    ordered = sorted(logprob_diffs(pairs))
    differing = sum(one != other for a, b in pairs for one, other in zip(a.top, b.top, strict=True))
    return ErrorStats(statistics.fmean(ordered), ordered[len(ordered) * PERCENTILE // 100], differing / len(ordered))


class ReferenceText(_Record):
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


def noise_floor_of(passages: Iterable[ReferenceText]) -> ErrorStats:
    floor = compare_scores([(passage.exact, passage.rounded) for passage in passages])
    return floor._replace(mean=max(floor.mean, _LEAST_FLOOR), high=max(floor.high, 5 * _LEAST_FLOOR))


class RenderedChat(_Record):
    name: str
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None
    renderings: tuple[TokenIds, ...] = Field(min_length=1)


class Reference(_Record):
    format: Literal[1]
    checkpoint: str
    revision: str | None
    gpu: str
    fp8_cache: bool
    fp8_prefill: bool = False
    noisier_switches: tuple[str, ...] = ()
    """Holds "1" if a right server with PATCHBAY_FP8_PREFILL=1 has more noise than this floor."""
    transformers: str
    weakening: float = Field(gt=0, lt=1)
    weakened_error: FiniteFloat
    """The mean error with that share of the middle layer's work left out, and no rounding."""
    texts: tuple[ReferenceText, ...] = Field(min_length=1)
    long: ReferenceText
    conversations: tuple[RenderedChat, ...]

    @cached_property
    def floor(self) -> ErrorStats:
        return noise_floor_of(self.texts)

    @property
    def target(self) -> str:
        uses = ["an FP8 cache"] * self.fp8_cache + ["FP8 prefill"] * self.fp8_prefill
        return f"{self.gpu} with {' and '.join(uses)}" if uses else self.gpu

    def weakening_seen_at(self, limit: float) -> float:
        """The weakening that takes the mean error to `limit`, given that it and rounding add up as noise does."""
        return self.weakening * math.sqrt(limit**2 - self.floor.mean**2) / max(self.weakened_error, 1e-9)


def load_reference(path: Path) -> Reference:
    remedy = "Make it again with `patchbay reference`."
    try:
        with path.open("rb") as file:
            data = json.loads(file.read(_LARGEST_FILE))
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
