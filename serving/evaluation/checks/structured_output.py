"""Checks that output matches a JSON schema, streaming and not. A grammar forces it, so a weak model passes too."""

import json

from serving.evaluation.chat_outputs import NO_LOOPS, STREAMED, WHOLE, canonical_json, chat_in_modes, has_answered
from serving.evaluation.checks import CheckResult, EvalTarget
from serving.evaluation.corpus import load_corpus

_PROMPT = [{"role": "user", "content": 'Which city is in Norway? Answer as {"city": "NAME"}.'}]


def check_schemas(target: EvalTarget) -> CheckResult:
    schema = load_corpus().tools[0]["function"]["parameters"]
    allowed = [json.dumps({"city": city}) for city in schema["properties"]["city"]["enum"]]
    response_format = {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}
    request = {"messages": _PROMPT, "response_format": response_format, **NO_LOOPS}
    result = CheckResult("pass", "Outputs match their schema, streaming or not.")
    for mode, output in chat_in_modes(target.server, request, (WHOLE, STREAMED)).items():
        if output.is_finished and output.lacks_answer and canonical_json(output.reasoning) in allowed:
            return CheckResult("fail", f"A {mode} response has its answer in the reasoning, and no content.")
        if not has_answered(target.server, output, "city"):
            result = CheckResult("unknown", f"The model did not finish a {mode} response.")
        elif canonical_json(output.content) not in allowed:
            return CheckResult("fail", f"A {mode} response violates its grammar: {output.shown()}")
    return result
