"""The `arguments` and `streaming` checks against a scripted server, with faults in its parser or a weak model."""

import json
import random
from itertools import product

import jsonschema
import pytest

from serving.evaluation.runner import CHECKS
from serving.evaluation.tool_cases import FORCED_CALLS

CALLS = {call.function["name"]: call for call in FORCED_CALLS}


def scripted(change, pick=lambda values: values[0]):
    """A server whose model obeys the grammar. `change(reply, request)` edits each reply, or returns a status."""

    def respond(path, request):
        if path == "/detokenize":
            return {"prompt": "".join(map(chr, request["tokens"]))}
        name = request["tools"][0]["function"]["name"]
        reply = {"name": name, "arguments": None, "content": "", "reasoning": "", "finish": "stop"}
        if "structured_outputs" in request:
            reply["written"] = reply["content"] = request["structured_outputs"]["choice"][0]
        else:
            arguments = {key: pick(values) for key, values in CALLS[name].allowed.items()}
            reply["written"] = reply["arguments"] = json.dumps(arguments)
        if status := change(reply, request):
            return status
        last = {"finish_reason": reply["finish"], "token_ids": [*map(ord, reply["written"])]}
        text = {"content": reply["content"], "reasoning": reply["reasoning"]}

        def call(name, arguments):
            function = {"name": name, "arguments": arguments}
            return {"tool_calls": [{"index": 0, "function": function}] if reply["arguments"] else []}

        if not request.get("stream"):
            return {"choices": [last | {"message": text | call(reply["name"], reply["arguments"])}]}
        deltas = [text | call(reply["name"], ""), *(call(None, piece) for piece in reply["arguments"] or "")]
        return [{"choices": [choice]} for choice in (*({"delta": each} for each in deltas), last | {"delta": {}})]

    return respond


def replacing(field, old, new, when=lambda _: True):
    return lambda reply, request: reply.update({field: reply[field].replace(old, new)} if when(request) else {})


def setting(when=lambda _: True, **fields):
    return lambda reply, request: reply.update(fields if when(request) else {})


def streamed(request):
    return request.get("stream")


def coarse(request):
    return request.get("stream_interval", 1) > 1


def required(request):
    return request["tool_choice"] == "required"


SEAT = '{"row": 12, "aisle": false}'
FAULTS = {
    "$ref as a string": ("arguments", replacing("arguments", SEAT, json.dumps(SEAT)), "`$ref`"),
    "a string as a number": ("arguments", replacing("arguments", '"42"', "42"), "`$ref`"),
    "false as 0": ("arguments", replacing("arguments", "false", "0"), "`$ref`"),
    "only when required": ("arguments", replacing("arguments", "12", '"12"', required), "`$ref`"),
    "anyOf as a string": ("arguments", replacing("arguments", "2.5", '"2.5"'), "`anyOf`"),
    "a string as a boolean": ("arguments", replacing("arguments", '"true"', "true"), "`anyOf`"),
    "nullable as a string": ("arguments", replacing("arguments", ": 3", ': "3"'), "`anyOf`"),
    "an open object": ("arguments", replacing("arguments", '"depth": 2', '"depth": "2"'), "open object"),
    "a cut name": ("arguments", replacing("name", "web-", ""), "hyphen"),
    "a lost tag": ("arguments", replacing("arguments", "</parameter>", ""), "tags in a string"),
    "a lost brace": ("arguments", replacing("arguments", "}}", "}", streamed), "A streaming call"),
    "only in large chunks": ("arguments", replacing("arguments", "12", "1", coarse), "A coarsely streamed call"),
    "no grammar": ("arguments", setting(arguments=None, content="No."), "'No.'"),
    "a lost call": ("arguments", setting(arguments=None), "violates its grammar"),
    "leaked markup": ("arguments", setting(streamed, content="<tool_call>"), "the text ''"),
    "lost text": ("streaming", replacing("content", " Done.", "", streamed), "the text"),
    "held-back text": ("streaming", replacing("content", ": <tool", ":", coarse), "coarsely streamed"),
    "a call from prose": ("streaming", setting(streamed, arguments="{}"), "the calls []"),
    "lost reasoning": ("streaming", setting(coarse, reasoning="Hm."), "the reasoning"),
    "a crash": ("streaming", lambda *_: 500, "500"),
}
WEAK_MODELS = {
    "loops": setting(finish="length", arguments='{"a":  '),
    "is cut off, and reported as finished": setting(written=" " * 2048, arguments="{"),
    "is aborted": setting(streamed, finish="abort", arguments="{"),
    "stops at once": setting(written="", arguments=None, content=""),
    "stops in its reasoning": setting(written="seat body", reasoning="seat body", arguments=None, content=""),
    "has its schema rejected": lambda *_: 400,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_parser_fault_fails(fake_target, fault):
    check, change, message = FAULTS[fault]
    result = CHECKS[check].run(fake_target(scripted(change)))
    assert (result.outcome, message in result.summary) == ("fail", True), result.summary


@pytest.mark.parametrize("check", ["arguments", "streaming"])
@pytest.mark.parametrize("model", WEAK_MODELS)
def test_a_weak_model_is_unknown(fake_target, check, model):
    assert CHECKS[check].run(fake_target(scripted(WEAK_MODELS[model]))).outcome == "unknown"


@pytest.mark.parametrize(
    ("check", "change"),
    [
        ("arguments", replacing("arguments", "12", "1.2e1", streamed)),
        ("arguments", replacing("arguments", SEAT, '{"aisle":false,"row":12}', streamed)),
        ("arguments", setting(required, finish="length", arguments="{")),
        ("streaming", replacing("content", "Done.", "Done.\n", streamed)),
        ("streaming", setting(streamed, written="other", reasoning="Another thought.")),
    ],
)
def test_any_allowed_value_and_spelling_passes(fake_target, check, change):
    assert CHECKS[check].run(fake_target(scripted(change, random.Random(0).choice))).outcome == "pass"


def test_responses_from_other_tokens_are_not_compared(fake_target):
    change = setting(streamed, written="other", content="other")
    assert CHECKS["streaming"].run(fake_target(scripted(change))).outcome == "unknown"


def test_a_rejected_request_does_not_hide_a_failure(fake_target):
    def change(reply, _):
        return 400 if reply["name"] == "book_seat" else reply.update(arguments="{}")

    assert CHECKS["arguments"].run(fake_target(scripted(change))).outcome == "fail"


@pytest.mark.parametrize("call", FORCED_CALLS, ids=lambda call: call.kind)
def test_the_allowed_values_are_those_of_the_schema(call):
    validator = jsonschema.Draft202012Validator(call.function["parameters"])
    others = [None, True, 0, 3, 2.5, 42, "", "null", "true", "42", {}, []]
    for values in product(*([*allowed, *others] for allowed in call.allowed.values())):
        arguments = dict(zip(call.allowed, values, strict=True))
        assert call.allows(call.function["name"], json.dumps(arguments)) == validator.is_valid(arguments)
