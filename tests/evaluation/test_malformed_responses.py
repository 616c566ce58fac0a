"""Mutates a real engine's replies, one at a time, and replays them to each step of an evaluation."""

import json
import random
from unittest import mock

import pytest

from serving.catalog.known_answers import KnownAnswer
from serving.catalog.recipes import load_recipe
from serving.catalog.references import load_reference
from serving.engine.http import http_request
from serving.errors import CouldNotTellError
from serving.evaluation.checks import CheckResult, EvalTarget, decoding, teacher_forcing
from serving.evaluation.checks.chat_template import require_same_vocabulary
from serving.evaluation.host_report import judge_known_answer
from serving.evaluation.html_report import render_html
from serving.evaluation.render import result_lines
from serving.evaluation.runner import CHECKS, Evaluation
from serving.evaluation.server import CHAT, Server, address_of
from serving.gateway.api.response import EngineResponse

pytestmark = pytest.mark.slow

NESTED = "[" * 50_000 + "]" * 50_000
BODIES = [b"<html>\n<p>Welcome</p>\n</html>", b"null", b"[]", b"{}", b"\xff\xfe", NESTED.encode()]
# As JSON text. None of these is a log-probability, a token or a counter.
NUMBERS = ["NaN", "Infinity", "-Infinity", "1e999", "-1e300", "1.7e308", "9" * 400, "9" * 5000]
OTHER_TYPES = ["null", "true", '"x\\ny"', '"\\ud800"', "[]", "{}", "[[]]", "[null]", '{"a": 1}', "-1", "0.5", NESTED]
COUNTERS = "vllm:spec_decode_num_draft_tokens_total {}\nvllm:spec_decode_num_accepted_tokens_total {}\n"
MUTATIONS_PER_STEP = 60


def start(target):
    require_same_vocabulary(target.server.with_model(None), target.reference)
    return CheckResult("pass", "")


def known_answer(target):
    prompt = KnownAnswer(ask="What is the capital of France?", expect=("Paris",))
    body = target.server._post(CHAT, {"messages": [{"role": "user", "content": prompt.ask}], "temperature": 0})
    judged = judge_known_answer(prompt, EngineResponse(200, [], body))
    return CheckResult({"passed": "pass", "inconclusive": "unknown"}.get(judged.outcome, "fail"), repr(judged.said))


STEPS = {"start": start, "known answer": known_answer} | {name: part.run for name, part in CHECKS.items()}


class Recording:
    """Stands in for the HTTP client. The demo has no encoder and no draft, so this supplies both."""

    def __init__(self):
        self.replies, self.changed, self.readings = {}, {}, 0

    def __call__(self, host, port, path, **options):
        request = json.loads(options["json"] or "{}")
        request.pop("cache_salt", None)
        self.readings += path == "/metrics"
        key = path, json.dumps(request), path == "/metrics" and self.readings
        if key not in self.replies:
            if self.changed:
                return 503, b"Only a mutated reply leads to this request."
            if request.get("top_logprobs"):
                item, question = request["messages"][0]["content"]
                request["messages"][0]["content"] = f"{json.dumps(item)[-200:-180]} {question['text']}"
            if "max_tokens" in request and not request.keys() & {"tool_choice", "response_format"}:
                request["max_tokens"] = min(request["max_tokens"], 4)
            options["json"] = options["json"] and json.dumps(request).encode()
            status, body = http_request(host, port, path, **options)
            if path == "/metrics":
                body += COUNTERS.format(100 * self.readings, 60 * self.readings).encode()
            self.replies[key] = status, body
        return self.changed.get(key, self.replies[key])

    def run(self, step, target, changed):
        self.changed, self.readings = changed, 0
        with mock.patch("serving.evaluation.server.http_request", self):
            try:
                return step(target)
            except CouldNotTellError as error:
                return CheckResult("unknown", str(error))


def mutated(draw, body):
    """The body with one change, and whether that change leaves no wrong answer to find."""
    if draw.random() < 0.2:
        return draw.choice([*BODIES, body[: draw.randrange(min(len(body), 200))]]), True
    if body.startswith(b"#"):
        return body + COUNTERS.format(*draw.sample(["1", draw.choice(NUMBERS)], 2)).encode(), True
    if body.startswith(b"data:"):
        events = body.split(b"\n\n")
        at = draw.randrange(events.index(b"data: [DONE]"))
        event, is_malformed = mutated(draw, events[at].removeprefix(b"data:"))
        return b"\n\n".join([*events[:at], b"data: " + event, *events[at + 1 :]]), is_malformed
    parent, key = [json.loads(body)], 0
    top = parent
    while isinstance(value := parent[key], dict | list) and value and (parent is top or draw.random() < 0.85):
        keys = list(value) if isinstance(value, dict) else range(len(value))
        # Most fields of a real reply are null, or are not read.
        weights = [
            5 if isinstance(value[each], dict | list) else 1 if value[each] is not None else 0.2 for each in keys
        ]
        parent, [key] = value, draw.choices(keys, weights)
    if draw.random() < 0.15:
        del parent[key]
        return json.dumps(top[0]).encode(), False
    is_number = isinstance(value, int | float) and draw.random() < 0.6
    parent[key] = "<mutation>"
    text = json.dumps(top[0]).replace('"<mutation>"', draw.choice(NUMBERS if is_number else OTHER_TYPES))
    return text.encode(), is_number


@pytest.fixture(scope="module")
def target(demo_engines):
    whole = load_reference(load_recipe("demo").reference)
    short = {"texts": whole.texts[:1], "long": whole.texts[1], "conversations": whole.conversations[:1]}
    return EvalTarget(Server(address_of(demo_engines(1)[0].ready().url), model="demo"), whole.model_copy(update=short))


@pytest.mark.parametrize("name", STEPS)
def test_a_mutated_reply_gives_one_short_line_and_never_a_false_fault(target, name, monkeypatch):
    monkeypatch.setattr(decoding, "_ROUNDS", [decoding._Round("3 streams", 3, 4, 0)])
    monkeypatch.setattr(teacher_forcing, "_CACHED_PLACES", 3)
    recording, draw = Recording(), random.Random(name)
    assert recording.run(STEPS[name], target, {}).outcome == "pass"
    real = {key: body for key, (status, body) in sorted(recording.replies.items()) if status == 200}
    paths, outcomes = sorted({key[0] for key in real}), []
    for _ in range(MUTATIONS_PER_STEP):
        path = draw.choice(paths)
        key = draw.choice([key for key in real if key[0] == path])
        body, is_malformed = mutated(draw, real[key])
        result = recording.run(STEPS[name], target, {key: (200, body)})
        assert not (is_malformed and result.outcome == "fail"), (result.summary, body[:2000])
        assert len(result.summary.splitlines()) <= 1 and len(result.summary) < 600
        evaluation = Evaluation(target, {"texts": result})
        json.dumps(evaluation.as_json(), allow_nan=False)
        assert all(len(line.encode()) < 700 for line in result_lines("texts", result))
        render_html(evaluation).encode()
        outcomes.append(result.outcome)
    assert outcomes.count("unknown") >= MUTATIONS_PER_STEP // 6
