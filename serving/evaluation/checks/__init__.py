"""The checks of `patchbay eval`, which its output calls parts. Each maps an `EvalTarget` to a `CheckResult`."""

from dataclasses import dataclass, field
from typing import Literal

from serving.catalog.references import Reference
from serving.errors import CouldNotTellError
from serving.evaluation.server import Server

# A check is absent if the deployment does not have the feature that it tests.
Outcome = Literal["pass", "fail", "unknown", "absent"]


@dataclass(frozen=True)
class EvalTarget:
    server: Server
    reference: Reference | None = None
    has_draft: bool = False
    """Whether the recipe enables speculative decoding."""

    def require_reference(self) -> Reference:
        if self.reference is None:
            raise CouldNotTellError("It needs a reference: see `patchbay reference`.")
        return self.reference


@dataclass(frozen=True)
class Measure:
    name: str
    value: float
    floor: float | None
    limit: float

    @property
    def passed(self) -> bool:
        return self.value <= self.limit

    def __str__(self) -> str:
        over = f", {self.value / self.floor:.1f} times the floor of {self.floor:.3f}" if self.floor else ""
        return f"{self.name}: {self.value:.3f}{over}; the limit is {self.limit:.3f}"


@dataclass(frozen=True)
class CheckResult:
    outcome: Outcome
    summary: str
    measures: list[Measure] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    """Each token's log-probability error, for the plot."""


def result_from_measures(summary: str, measures: list[Measure], gaps: list[float] | None = None) -> CheckResult:
    return CheckResult("pass" if all(measure.passed for measure in measures) else "fail", summary, measures, gaps or [])
