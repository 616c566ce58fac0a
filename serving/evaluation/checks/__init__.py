"""The parts of `patchbay eval`. Each is a function from a `Subject` to a `Result`."""

from dataclasses import dataclass, field
from typing import Literal

from serving.catalog.references import Reference
from serving.errors import CouldNotTellError
from serving.evaluation.server import Server

# A part is absent where the deployment does not offer what it is about.
Outcome = Literal["pass", "fail", "unknown", "absent"]


@dataclass(frozen=True)
class EvalTarget:
    server: Server
    reference: Reference | None = None
    has_draft: bool = False
    """Its recipe asks for one."""

    def needed_reference(self) -> Reference:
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
    def holds(self) -> bool:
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
    """Each token's error, for the plot."""


def result_from_measures(summary: str, measures: list[Measure], gaps: list[float] | None = None) -> CheckResult:
    return CheckResult("pass" if all(measure.holds for measure in measures) else "fail", summary, measures, gaps or [])
