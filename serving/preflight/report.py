"""The result of a check. Field names appear in the JSON report."""

from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from serving.messages.dry_load import Problem, Severity, Stage
from serving.preflight.edits import Edit

Verdict = Literal["pass", "fail", "unknown"]

EXIT_CODES: dict[Verdict, int] = {"pass": 0, "fail": 1, "unknown": 3}
NEW_EXPORT = "Only a new export helps:"


@dataclass(kw_only=True)
class Finding:
    """One reported problem. `count` is the number of tensors or layers that it affects.

    `command` and `changes` are set only if they passed a dry load.
    """

    kind: str
    severity: Severity = "fault"
    message: str
    remedy: str
    count: int = 1
    stage: int | None = None
    tensor: str | None = None
    pattern: str | None = None
    patch: str | None = None
    command: str | None = None
    raised_at: str | None = None
    changes: list[Edit] = field(default_factory=list)


@dataclass(kw_only=True)
class RootCause:
    """The common cause of several problems, which are its `symptoms`.

    `edits` are alternative fixes, each tried alone. `export` says what a new export must change if none of them works.
    """

    kind: str
    message: str
    symptoms: list[Problem]
    export: str
    edits: list[Edit] = field(default_factory=list)
    pattern: str | None = None

    @property
    def remedy(self) -> str:
        return f"{NEW_EXPORT} {self.export}"


class FindingError(Exception):
    """Ends the check early with one finding."""

    def __init__(self, kind: str, message: str, remedy: str, severity: Severity = "fault") -> None:
        super().__init__(message)
        self.finding = Finding(kind=kind, severity=severity, message=message, remedy=remedy)


@dataclass(kw_only=True)
class Report:
    checkpoint: str
    gpu: str
    gpu_count: int | None = None
    stock: bool = False
    vllm: str | None = None
    stages: list[Stage] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict:
        severities = {finding.severity for finding in self.findings}
        return "fail" if "fault" in severities else "unknown" if "unknown" in severities else "pass"

    @property
    def weights_per_gpu(self) -> int | None:
        """Bytes of weights on the most loaded GPU, summed over the stages that share it."""
        if not self.stages or any(stage.weights is None for stage in self.stages):
            return None
        devices = {device for stage in self.stages for device in stage.devices}
        shared = [
            sum((stage.weights or 0) * stage.devices.count(device) for stage in self.stages) for device in devices
        ]
        return max(shared, default=self.stages[0].weights)

    def as_json(self) -> dict[str, Any]:
        stages = [_stage_json(stage) for stage in self.stages]
        first = stages[0] if stages else _stage_json(Stage())
        return {
            "verdict": self.verdict,
            "checkpoint": self.checkpoint,
            "gpu": self.gpu,
            "gpu_count": self.gpu_count,
            "stock": self.stock,
            "vllm": self.vllm,
            "weights_gib_per_gpu": gib(self.weights_per_gpu),
            **{key: first[key] for key in ("backends", "reserve_gib_per_gpu", "kv_cache")},
            "stages": stages,
            "findings": msgspec.to_builtins(self.findings),
            "notes": self.notes,
        }


def gib(size: int | None) -> float | None:
    return None if size is None else round(size / 2**30, 3)


def _stage_json(stage: Stage) -> dict[str, Any]:
    cache = None
    if stage.kv_tokens is not None and stage.max_model_len:
        cache = {
            "gib_per_gpu": gib(stage.kv_bytes),
            "tokens": stage.kv_tokens,
            "max_model_len": stage.max_model_len,
            "full_length_requests": round(stage.kv_tokens / stage.max_model_len, 2),
        }
    return {
        "stage": stage.number,
        "name": stage.name,
        "devices": stage.devices,
        "backends": stage.backends,
        "weights_gib_per_gpu": gib(stage.weights),
        "work_buffers_gib_per_gpu": gib(stage.work_buffers),
        "reserve_gib_per_gpu": gib(stage.reserve),
        "kv_cache": cache,
    }
