"""The cases of the MoE sweep, and its messages between the host and the engine."""

import itertools
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal, Self, TypedDict

ALIGNED_WIDTH = 512
UNALIGNED_WIDTH = 352  # Gemma-4 at TP2: a multiple of 32, but not of any kernel's tile

_FLASHINFER = ("flashinfer_cutlass", "flashinfer_trtllm")
_FP8 = ("triton", "marlin", "humming", "hpc", *_FLASHINFER)
# The values of --moe-backend that vLLM accepts on CUDA for each checkpoint format.
BACKENDS = {
    "bf16": ("auto", "triton", "batched_triton", *_FLASHINFER),
    "fp8-tensor": ("auto", "cutlass", *_FP8),
    "fp8-channel": ("auto", "cutlass", *_FP8),
    "fp8-block": ("auto", "deep_gemm", *_FP8),
    "nvfp4": (
        *("auto", "cutlass", "marlin", "humming", "emulation", "b12x"),
        *(*_FLASHINFER, "flashinfer_cutedsl", "flashinfer_b12x"),
    ),
    "int4": ("auto", "triton", "marlin", "humming", "emulation", "flashinfer_trtllm"),
    # These two ignore --moe-backend.
    "int4-fp8": ("auto",),
    "mxfp4": ("auto",),
}

Side = Literal["input", "output"]
SIDES: tuple[Side, ...] = ("output", "input")


@dataclass(frozen=True)
class Case:
    """One expert layer. `router_weight` says what the weight scales: Llama 4 has it on the input."""

    format: str
    backend: str
    gated: bool = True
    router_weight: Side = "output"
    width: int = ALIGNED_WIDTH
    hidden: int = 768
    experts: int = 8

    def __str__(self) -> str:
        shape = f"{'gated' if self.gated else 'non-gated'}, width {self.width}"
        return f"{self.format} on {self.backend}, {shape}, router weight on {self.router_weight}"


class Status(StrEnum):
    RIGHT = "right"  # within the tolerance
    WRONG = "wrong"  # ran, and outside the tolerance
    DECLINED = "declined"  # rejected while the layer was built, before any weight was loaded
    CRASHED = "crashed"  # raised, crashed or timed out, so accuracy is unknown
    NOT_RUN = "not-run"  # this host lacks the backend's library, or the GPU that it needs


@dataclass(frozen=True)
class SweepCell:
    """The outcome of one case.

    `error` is the relative L2 error against float32, at the batch size where it is largest. It is None if the layer
    gave no output or a non-finite one. `kernel` names the class that vLLM selected, and
    `detail` says why there is no error.
    """

    case: Case
    status: Status
    error: float | None = None
    tolerance: float | None = None
    kernel: str = ""
    detail: str = ""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        typed: dict[str, Any] = {"case": Case(**fields["case"]), "status": Status(fields["status"])}
        return cls(**fields | typed)


class SweepRequest(TypedDict):
    """`cases` have a Case's fields. `workers` of them are measured at a time, each for at most `seconds`."""

    cases: list[dict[str, Any]]
    workers: int
    seconds: float


class SweepAnswer(TypedDict, total=False):
    """`cells` have a SweepCell's fields. In their place, `failure` says why no case could be measured."""

    cells: list[dict[str, Any]]
    failure: str


def all_cases() -> list[Case]:
    return [
        Case(format, backend, gated, side, width)
        for format, backends in BACKENDS.items()
        for backend in backends
        for gated, width, side in itertools.product((True, False), (ALIGNED_WIDTH, UNALIGNED_WIDTH), SIDES)
    ]
