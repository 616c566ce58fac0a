"""Mutates a real engine's responses, one at a time, and replays them to each step of an evaluation."""

import json
import random
from unittest import mock

import pytest

from serving.catalog.known_answers import KnownAnswer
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
from tests.evaluation.fake_speech import audio_of, spoken, write_reference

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
    verdict = judge_known_answer(prompt, EngineResponse(200, [], body))
    return CheckResult({"passed": "pass", "inconclusive": "unknown"}.get(verdict.outcome, "fail"), repr(verdict.said))


STEPS = {"start": start, "known answer": known_answer} | {name: check.run for name, check in CHECKS.items()}
del STEPS["arguments"]  # It reads its responses with the code of `tools`.


class RecordingClient:
    """An HTTP client that records and replays. It fakes an encoder, speech and a draft model, which the demo lacks."""

    def __init__(self):
        self.responses, self.changed, self.metrics_reads = {}, {}, 0

    def __call__(self, host, port, path, **options):
        request = json.loads(options["json"] or "{}")
        request.pop("cache_salt", None)
        self.metrics_reads += path == "/metrics"
        key = path, json.dumps(request), path == "/metrics" and self.metrics_reads
        if key not in self.responses:
            if self.changed:
                return 503, b"Only a mutated response leads to this request."
            if "speech_codes" in request:
                choice = {"message": {"audio": audio_of(spoken(0))}}
                return self.responses.setdefault(key, (200, json.dumps({"choices": [choice]}).encode()))
            if request.get("top_logprobs"):
                item, question = request["messages"][0]["content"]
                request["messages"][0]["content"] = f"{json.dumps(item)[-200:-180]} {question['text']}"
            if "max_tokens" in request and not request.keys() & {"tool_choice", "response_format"}:
                request["max_tokens"] = min(request["max_tokens"], 4)
            options["json"] = options["json"] and json.dumps(request).encode()
            status, body = http_request(host, port, path, **options)
            if path == "/metrics":
                body += COUNTERS.format(100 * self.metrics_reads, 60 * self.metrics_reads).encode()
            self.responses[key] = status, body
        return self.changed.get(key, self.responses[key])

    def run(self, step, target, changed):
        self.changed, self.metrics_reads = changed, 0
        with mock.patch("serving.evaluation.server.http_request", self):
            try:
                return step(target)
            except CouldNotTellError as error:
                return CheckResult("unknown", str(error))


def mutated(rng, body):
    """Return the body with one mutation, and whether the result is certainly malformed and so must not fail."""
    if rng.random() < 0.2:
        return rng.choice([*BODIES, body[: rng.randrange(min(len(body), 200))]]), True
    if body.startswith(b"#"):
        return body + COUNTERS.format(*rng.sample(["1", rng.choice(NUMBERS)], 2)).encode(), True
    if body.startswith(b"data:"):
        events = body.split(b"\n\n")
        at = rng.randrange(events.index(b"data: [DONE]"))
        event, is_malformed = mutated(rng, events[at].removeprefix(b"data:"))
        return b"\n\n".join([*events[:at], b"data: " + event, *events[at + 1 :]]), is_malformed
    parent, key = [json.loads(body)], 0
    top = parent
    while isinstance(value := parent[key], dict | list) and value and (parent is top or rng.random() < 0.85):
        keys = list(value) if isinstance(value, dict) else range(len(value))
        # Most fields of a real response are null, or are not read.
        weights = [
            5 if isinstance(value[each], dict | list) else 1 if value[each] is not None else 0.2 for each in keys
        ]
        parent, [key] = value, rng.choices(keys, weights)
    if rng.random() < 0.15:
        del parent[key]
        return json.dumps(top[0]).encode(), False
    is_number = isinstance(value, int | float) and rng.random() < 0.6
    parent[key] = "<mutation>"
    text = json.dumps(top[0]).replace('"<mutation>"', rng.choice(NUMBERS if is_number else OTHER_TYPES))
    return text.encode(), is_number


@pytest.fixture(scope="module")
def target(demo_engines, tmp_path_factory):
    full = load_reference(write_reference(tmp_path_factory.mktemp("reference")))
    short = {"texts": full.texts[:1], "long": full.texts[1], "conversations": full.conversations[:1]}
    return EvalTarget(Server(address_of(demo_engines(1)[0].ready().url), model="demo"), full.model_copy(update=short))


@pytest.mark.parametrize("name", STEPS)
def test_a_mutated_response_gives_one_short_line_and_never_a_false_failure(target, name, monkeypatch):
    monkeypatch.setattr(decoding, "_BATCHES", [decoding._Batch("3 streams", 3, 4, 0)])
    monkeypatch.setattr(teacher_forcing, "_CACHED_POSITIONS", 3)
    recording, rng = RecordingClient(), random.Random(name)
    assert recording.run(STEPS[name], target, {}).outcome == "pass"
    real = {key: body for key, (status, body) in sorted(recording.responses.items()) if status == 200}
    paths, outcomes = sorted({key[0] for key in real}), []
    for _ in range(MUTATIONS_PER_STEP):
        path = rng.choice(paths)
        key = rng.choice([key for key in real if key[0] == path])
        body, is_malformed = mutated(rng, real[key])
        result = recording.run(STEPS[name], target, {key: (200, body)})
        assert not (is_malformed and result.outcome == "fail"), (result.summary, body[:2000])
        assert len(result.summary.splitlines()) <= 1 and len(result.summary) < 600
        evaluation = Evaluation(target, {"texts": result})
        json.dumps(evaluation.as_json(), allow_nan=False)
        assert all(len(line.encode()) < 700 for line in result_lines("texts", result))
        render_html(evaluation).encode()
        outcomes.append(result.outcome)
    assert outcomes.count("unknown") >= MUTATIONS_PER_STEP // 6
