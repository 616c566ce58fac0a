"""Messages between `patchbay reference` and the reference model in the engine."""

from typing import Any, TypedDict

PROGRESS_FILE = "progress.json"
# The engine reads it in `serving.plugins.hopper.precision`, which the host may not import.
FP8_SWITCH = "PATCHBAY_FP8_PREFILL"
# A reference keeps one audio sample in this many. It is prime, so that they fall on every phase of each upsampling.
SAMPLE_STRIDE = 97


class RoundingTarget(TypedDict):
    """The properties of a deployment that determine its rounding error."""

    capability: int
    """The GPU's compute capability, as in 90. 0 for the CPU."""
    fp8_cache: bool | None
    """None leaves it to the checkpoint, as vLLM's `auto` does."""


class Conversation(TypedDict):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None


class ReferenceRequest(TypedDict):
    folder: str
    work: str
    """A folder for the progress file, and for the state from which an interrupted run resumes."""
    device: str
    target: RoundingTarget
    fp8_prefill: bool
    context: int | None
    texts: list[str]
    long_text: str
    conversations: list[Conversation]
    template: str | None
    template_settings: dict[str, Any]


class ReferenceProgress(TypedDict):
    done: int
    total: int
    resumed_at: int


class ScoresMessage(TypedDict):
    logprobs: list[float]
    top: list[int]


class TextMessage(TypedDict):
    ids: list[int]
    text: str
    exact: ScoresMessage
    rounded: ScoresMessage


class SpokenMessage(TypedDict):
    talker: ScoresMessage
    predictor: ScoresMessage
    samples: list[int]


class UtteranceMessage(TypedDict):
    prompt: str
    voice: str
    reply_token: int
    reply_length: int
    codes: list[list[int]]
    exact: SpokenMessage
    rounded: SpokenMessage


class ReferenceResult(TypedDict):
    transformers: str
    fp8_cache: bool
    fp8_prefill: bool
    noisier_switches: list[str]
    texts: list[TextMessage]
    long: TextMessage
    weakening: float
    weakened: list[ScoresMessage]
    renderings: list[list[list[int]]]
    """For each conversation, the token sequences that a correct server may render. Empty if they are unknown."""
    speech: list[UtteranceMessage]


class ReferenceRejection(TypedDict):
    reason: str
