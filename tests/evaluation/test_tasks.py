"""`patchbay eval --task` on fake reasoning models that follow vLLM's rules for max_tokens and stop strings."""

import json
import random
import time
from collections import Counter
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from serving.cli.app import build_app
from serving.errors import CouldNotTellError
from serving.evaluation.task_client import DEFAULT_MAX_TOKENS, TaskAnswer, TaskClient, TaskPrompt
from serving.evaluation.tasks import _scores

STOPS = ["Question:", "\n\n", "a", "b", "END"]
STYLES = ["parser", "tags", "closing tag", "parser, for hard questions"]


def fake_model(style, context):
    """A token is a character. The question "N,A" gets N tokens of reasoning, and then the answer A."""

    def respond(path, body):
        if path != "/v1/chat/completions":
            return {"data": [{"id": "m"}], "tokens": [1]}
        prompt = body["messages"][-1]["content"]
        length, _, answer = prompt.partition(",")
        if not length.isdecimal():
            length, answer = 0 if "hard" in style else 9, "42"
        thought = ("\n\nQuestion: 7 " * int(length))[: int(length)] if style != "none" else ""
        text = f"{'<think>' * (style == 'tags')}{thought}</think>\n\n{answer}" if thought else answer
        room = context - len(prompt)
        if (limit := body["max_tokens"] or room) > room or len(body.get("stop", ())) > 4:
            return 400
        finish, text = "length" if len(text) > limit else "stop", text[:limit]
        if ends := [text.index(stop) for stop in body.get("stop", ()) if stop in text]:
            finish, text = "stop", text[: min(ends)]
        message = {"content": text}
        if thought and "parser" in style:
            reasoning, _, content = text.partition("</think>")
            message = {"reasoning": reasoning or None, "content": content or None}
        return {"choices": [{"message": message, "finish_reason": finish}]}

    return respond


def question(text, **more):
    return TaskPrompt("task", [{"role": "user", "content": text}], STOPS, **more)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(("context", "max_tokens"), [(4096, None), (10**6, None), (10**6, 1000)])
def test_an_answer_is_truncated_only_if_its_reasoning_does_not_fit(fake_target, style, context, max_tokens):
    rng, room = random.Random(0), min(context, max_tokens or DEFAULT_MAX_TOKENS)
    lengths = [rng.choice([rng.randrange(1, room - 100), room + rng.randrange(99)]) for _ in range(12)]
    questions = [
        question(f"{length},{n}{rng.choice(['', *STOPS])}", max_tokens=rng.choice([None, 10, 256]))
        for n, length in enumerate(lengths)
    ]
    answers = TaskClient(fake_target(fake_model(style, context)).server, max_tokens).answer_all(questions)
    assert answers == [
        TaskAnswer(str(n), False) if length < room else TaskAnswer("", True) for n, length in enumerate(lengths)
    ]


def test_a_model_that_does_not_reason_keeps_a_limit_only_if_the_task_has_one(fake_target):
    questions = [question("0," + "7" * 999), question("0,777777", max_tokens=3), question("0,7END77", max_tokens=5)]
    answers = TaskClient(fake_target(fake_model("none", 4096)).server).answer_all(questions)
    assert answers == [TaskAnswer("7" * 999, False), TaskAnswer("777", True), TaskAnswer("7", False)]


def test_the_timeout_grows_with_the_limit(fake_target):
    server = fake_target(lambda *request: time.sleep(0.1) or fake_model("parser", 10**6)(*request)).server
    assert TaskClient(replace(server, timeout=0.01)).answer_all([question("5,7")]) == [TaskAnswer("7", False)]


@pytest.mark.parametrize("response", ["<html>", 503, {"choices": [{"message": {}, "finish_reason": "abort"}]}])
def test_a_failed_request_is_retried_and_never_scored(fake_target, response):
    failures = [response] * 2
    server = fake_target(lambda *request: failures.pop() if failures else fake_model("parser", 4096)(*request)).server
    assert TaskClient(server).answer_all([question("5,7")]) == [TaskAnswer("7", False)]
    failures += [response] * 3
    with pytest.raises(CouldNotTellError):
        TaskClient(server).answer_all([question("5,7")])


def test_a_group_counts_the_truncated_answers_of_its_tasks():
    results = {"results": {name: {"acc,none": 0.5} for name in ("all", "a")}, "n-samples": {}}
    results["group_subtasks"] = {"all": ["some", "c"], "some": ["a", "b"], "a": []}
    assert [score.cut_answers for score in _scores(results, Counter(a=1, b=2, c=4, other=8))] == [7, 1]


@pytest.mark.slow
def test_lm_eval_scores_a_reasoning_model_and_reports_truncated_answers(fake_target, tmp_path, monkeypatch):
    monkeypatch.setattr("serving.evaluation.runner.CHECKS", {})
    arguments = ["--url", fake_target(fake_model("parser", 4096)).server.address]
    for name, lengths in {"easy": [300, 3000], "hard": [300, 5000]}.items():
        (rows := tmp_path / f"{name}.json").write_text(json.dumps([{"q": f"{n},{n}", "a": str(n)} for n in lengths]))
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": {"data_files": str(rows)}}
        task |= {"test_split": "train", "doc_to_text": "q", "doc_to_target": "a", "output_type": "generate_until"}
        task |= {"generation_kwargs": {"until": STOPS}, "metric_list": [{"metric": "exact_match"}]}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))
        arguments += ["--task", tmp_path / f"{name}.yaml"]
    done = CliRunner().invoke(build_app(), ["eval", *map(str, arguments), "--json", "--html", tmp_path / "page.html"])
    assert done.exit_code == 0, done.output
    scores = {each["task"]: (each["value"], each["cut_answers"]) for each in json.loads(done.stdout)["scores"]}
    assert scores == {"easy": (1, 0), "hard": (0.5, 1)}
    page = (tmp_path / "page.html").read_text()
    assert "on 2 samples, 1 truncated" in page and "--max-tokens" in page
