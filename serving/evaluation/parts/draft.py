"""A dead draft changes no answer and only costs time, so its counters are read."""

import json
from urllib.parse import quote

from serving.evaluation.parts import Measure, Result, Subject, measured
from serving.evaluation.server import COMPLETIONS, RefusedError, Server
from serving.gateway.api.counters import Drafted, drafted

_EASY_TO_GUESS = "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday, " * 4 + "Monday,"
_MOST_REJECTED = 0.9


def draft(subject: Subject) -> Result:
    server = subject.server
    if (before := _counters(server)) is None:
        if subject.has_draft:
            return Result("unknown", "The recipe has a draft, and the server counts no drafted tokens.")
        return Result("absent", "The server counts no drafted tokens.")
    server.post(COMPLETIONS, prompt=_EASY_TO_GUESS, max_tokens=64, temperature=0, ignore_eos=True)
    after = _counters(server) or before
    proposed, accepted = after["proposed"] - before["proposed"], after["accepted"] - before["accepted"]
    if proposed <= 0:
        return Result("unknown", "The draft proposed no token.")
    rejected = Measure("share rejected", 1 - accepted / proposed, None, _MOST_REJECTED)
    return measured(f"{accepted:.0f} of {proposed:.0f} drafted tokens were accepted.", [rejected])


def _counters(server: Server) -> Drafted | None:
    try:
        counters: Drafted | None = json.loads(server.get(f"/status?drafted={quote(server.model, safe='')}"))["drafted"]
    except RefusedError as error:
        if error.status != 404:
            raise
        return drafted([server.get("/metrics")])
    return counters
