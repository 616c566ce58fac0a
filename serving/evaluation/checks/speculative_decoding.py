"""Checks the draft acceptance rate. A broken draft model changes no output, so only the counters show it."""

from urllib.parse import quote

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from serving.evaluation.checks import CheckResult, EvalTarget, Measure, result_from_measures
from serving.evaluation.responses import DraftCounters, DraftStatus, MalformedResponseError, decode
from serving.evaluation.server import COMPLETIONS, HttpStatusError, Server

_PREDICTABLE_PROMPT = "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday, " * 4 + "Monday,"
_MAX_REJECTED_FRACTION = 0.9
_METRICS = {
    "vllm:spec_decode_num_draft_tokens_total": "proposed",
    "vllm:spec_decode_num_accepted_tokens_total": "accepted",
}


def check_draft(target: EvalTarget) -> CheckResult:
    server = target.server
    if (before := _counters(server)) is None:
        if target.has_draft:
            return CheckResult("unknown", "The recipe has a draft model, but the server counts no draft tokens.")
        return CheckResult("absent", "The server counts no draft tokens.")
    server.post(COMPLETIONS, prompt=_PREDICTABLE_PROMPT, max_tokens=64, temperature=0, ignore_eos=True)
    after = _counters(server) or before
    proposed, accepted = after["proposed"] - before["proposed"], after["accepted"] - before["accepted"]
    if proposed < 1:
        return CheckResult("unknown", "The draft model proposed no tokens.")
    if not 0 <= accepted <= proposed:
        return CheckResult("unknown", f"The counters are inconsistent: {accepted:.0f} of {proposed:.0f} were accepted.")
    rejected = Measure("share rejected", 1 - accepted / proposed, None, _MAX_REJECTED_FRACTION)
    return result_from_measures(f"{accepted:.0f} of {proposed:.0f} draft tokens were accepted.", [rejected])


def _counters(server: Server) -> DraftCounters | None:
    try:
        return decode("/status", server.get(f"/status?drafted={quote(server.model, safe='')}"), DraftStatus)["drafted"]
    except HttpStatusError as error:
        if error.status != 404:
            raise
    return _counters_in_metrics(server.get("/metrics"))


def _counters_in_metrics(page: bytes) -> DraftCounters | None:
    totals: dict[str, float] = {}
    try:
        for family in text_string_to_metric_families(page.decode()):
            for sample in family.samples:
                if name := _METRICS.get(sample.name):
                    totals[name] = totals.get(name, 0) + sample.value
        return msgspec.convert(totals, DraftCounters) if totals else None
    except (ValueError, IndexError, OverflowError, msgspec.ValidationError):
        raise MalformedResponseError("/metrics", f"its counters cannot be read, and it begins {page[:60]!r}") from None
