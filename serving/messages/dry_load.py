"""Messages between `patchbay check` and the dry load in the engine."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

LAYER_PARTITION = "VLLM_PP_LAYER_PARTITION"
# The default time limit of the remedy search.
REMEDY_SECONDS = 120
# The libraries that `--without` accepts, and the modules by which vLLM detects each.
LIBRARIES = {
    "flashinfer": ("flashinfer",),
    "cutlass-dsl": ("cutlass",),
    "deep-gemm": ("deep_gemm", "vllm.third_party.deep_gemm"),
    "flash-attn-2": ("vllm.vllm_flash_attn._vllm_fa2_C",),
    "flash-attn-3": ("vllm.vllm_flash_attn._vllm_fa3_C",),
    "flashmla": ("vllm._flashmla_C", "vllm._flashmla_extension_C"),
    "humming": ("humming",),
}

_DRIVER_BYTES = 600 << 20
_CONTEXT_BYTES = 520 << 20

Severity = Literal["fault", "unknown", "warning"]
Kind = Literal[
    "adapter",
    "backend",
    "config",
    "context",
    "dtype",
    "flag",
    "kernel",
    "media",
    "memory",
    "not-loaded",
    "not-simulated",
    "processor",
    "shape",
    "template",
    "tokenizer",
    "unused-tensor",
    "variable",
    "width",
]


@dataclass(frozen=True)
class GpuSpec:
    name: str
    capability: tuple[int, int]
    memory: int
    multiprocessors: int

    @property
    def cuda_memory(self) -> int:
        """Total bytes as CUDA reports them: nvidia-smi's figure less what the driver reserves."""
        return self.memory - _DRIVER_BYTES

    @property
    def free_memory(self) -> int:
        """Free bytes once a process has created its CUDA context."""
        return self.cuda_memory - _CONTEXT_BYTES


class SessionRequest(TypedDict):
    """`gpu` holds a GpuSpec's fields. `jobs` and `outcomes` are FIFOs with one JSON job or result on each line."""

    gpu: dict[str, Any] | None
    omni: bool
    stock: bool
    without: list[str]
    jobs: str
    outcomes: str


@dataclass(frozen=True, kw_only=True)
class DryLoadJob:
    """The arguments and environment of one `vllm serve`.

    `folders` maps each tokenizer and adapter in the arguments to a local folder. `header_only` means that the
    checkpoint has neither weights nor a tokenizer. `seconds` is the timeout.
    """

    arguments: list[str]
    env: dict[str, str]
    trust_remote_code: bool = False
    folders: dict[str, str] = field(default_factory=dict)
    header_only: bool = False
    seconds: float | None = None


@dataclass(kw_only=True)
class LayerInfo:
    """`name` is the module path in the model. `lookup_name` is what vLLM matches against the ignore list."""

    name: str
    lookup_name: str | None
    quantized: bool
    is_experts: bool


@dataclass(kw_only=True)
class Problem:
    """`subject` is the flag or variable at fault. `files` are the engine source files involved, innermost first."""

    kind: Kind
    severity: Severity = "fault"
    message: str
    subject: str | None = None
    suggestion: str | None = None
    tensor: str | None = None
    layer: LayerInfo | None = None
    raised_at: str | None = None
    files: list[str] = field(default_factory=list)
    stage: int | None = None
    in_draft: bool = False


@dataclass(kw_only=True)
class Stage:
    """One engine stage; a text model has one. Sizes are bytes on the most loaded GPU, or None if not reached.

    vLLM counts `work_buffers` as weights, because layers allocate them during construction.
    """

    number: int | None = None
    name: str | None = None
    devices: list[str] = field(default_factory=list)
    backends: dict[str, list[str]] = field(default_factory=dict)
    weights: int | None = None
    reserve: int | None = None
    budget: int | None = None
    kv_bytes: int | None = None
    kv_tokens: int | None = None
    max_model_len: int | None = None
    longest_context: int | None = None
    work_buffers: int = 0


@dataclass(kw_only=True)
class DryLoadResult:
    stages: list[Stage] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
