"""Messages between `patchbay verify` and the probe runner in the engine."""

from enum import Enum
from typing import Literal, NamedTuple, TypedDict

Needs = Literal["vllm", "omni", "gpu"]


class ProbeRequest(TypedDict):
    """`probes` maps a name to "module:function". `workers` of them run at once, each for at most `seconds`."""

    probes: dict[str, str]
    needs: Needs
    workers: int
    seconds: int


class Presence(str, Enum):  # noqa: UP042 - a probed installation may be on Python 3.10
    """Whether the bug that a probe tests for is present."""

    ABSENT = "absent"
    PRESENT = "present"
    NOT_APPLICABLE = "not-applicable"
    COULD_NOT_RUN = "could-not-run"

    __str__ = str.__str__


class ProbeFinding(NamedTuple):
    verdict: Presence
    detail: str
