"""Checks the tool parser. A grammar forces every output that is judged, so a weak model cannot fail."""

import json
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from serving.errors import CouldNotTellError
from serving.evaluation.chat_outputs import (
    ALL_MODES,
    NO_LOOPS,
    STREAMED,
    WHOLE,
    chat_in_modes,
    has_answered,
    streaming_difference,
)
from serving.evaluation.checks import CheckResult, EvalTarget
from serving.evaluation.corpus import load_corpus
from serving.evaluation.server import HttpStatusError, Server
from serving.evaluation.tool_cases import FORCED_CALLS, FORCED_TEXTS, ForcedCall

_PROMPT = 'What is the weather in Oslo? Call get_weather with {"city": "Oslo"}.'
_MARKED_CALL = re.compile(r"(?:<tool_call>|<\|tool_call\|>|\[TOOL_CALLS\]|<\|python_tag\|>)\s*+\[?\s*+(?=\{)")
# Random weights may spell a call one character at a time.
_MAX_ARGUMENT_TOKENS = 256
_PASSED = CheckResult("pass", "")

Case = Callable[[], CheckResult]


def check_tool_calls(target: EvalTarget) -> CheckResult:
    function = load_corpus().tools[0]["function"]
    cities = function["parameters"]["properties"]["city"]["enum"]
    call = ForcedCall("an enum", function, {"city": cities}, also_required=True)
    cases: list[Case] = [
        partial(_check_free_choice, target.server),
        partial(_check_forced_call, target.server, call, (WHOLE, STREAMED), _asking(_PROMPT)),
    ]
    return _run_cases(cases, "Forced calls match their schema, streaming or not.")


def check_arguments(target: EvalTarget) -> CheckResult:
    def case(call: ForcedCall) -> Case:
        request = _asking(f"Call {call.function['name']}.") | {"max_tokens": _MAX_ARGUMENT_TOKENS}
        return partial(_check_forced_call, target.server, call, ALL_MODES, request | {"parallel_tool_calls": False})

    return _run_cases([*map(case, FORCED_CALLS)], f"{len(FORCED_CALLS)} kinds of argument keep their values and types.")


def check_streaming(target: EvalTarget) -> CheckResult:
    cases = [partial(_check_forced_text, target.server, text) for text in FORCED_TEXTS]
    return _run_cases(cases, "Text with tool call tags is parsed the same, streaming or not.")


def _asking(prompt: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": prompt}]}


def _run_cases(cases: Sequence[Case], pass_summary: str) -> CheckResult:
    """Return the worst result, so that a request that the server rejects does not hide another's failure."""

    def run(case: Case) -> CheckResult:
        try:
            return case()
        except HttpStatusError as error:
            if "--tool-call-parser" in error.message:
                return CheckResult("absent", "The server has no tool parser.")
            return CheckResult("fail" if error.is_engine_failure else "unknown", str(error))
        except CouldNotTellError as error:
            return CheckResult("unknown", str(error))

    with ThreadPoolExecutor(len(cases)) as pool:
        results = [CheckResult("pass", pass_summary), *pool.map(run, cases)]
    return min(results, key=lambda result: ("absent", "fail", "unknown", "pass").index(result.outcome))


def _check_forced_call(server: Server, call: ForcedCall, modes: Sequence[str], request: dict[str, Any]) -> CheckResult:
    name = call.function["name"]
    request = request | {"tools": [{"type": "function", "function": call.function | {"strict": True}}], **NO_LOOPS}
    choices: list[Any] = [{"type": "function", "function": {"name": name}}, *["required"] * call.also_required]
    with ThreadPoolExecutor(len(choices)) as pool:
        answers = [*pool.map(lambda choice: chat_in_modes(server, request | {"tool_choice": choice}, modes), choices)]
    # With "required", a weak model may call again and again, so one finished call in each mode is enough.
    unfinished = set(modes)
    for outputs in answers:
        for mode, output in outputs.items():
            if has_answered(server, output, next(iter(call.allowed))):
                unfinished.discard(mode)
                if not output.calls or not all(call.allows(*each) for each in output.calls.values()):
                    return CheckResult("fail", f"A {mode} call with {call.kind} violates its grammar: {output.shown()}")
        if difference := streaming_difference(outputs):
            return CheckResult("fail", difference)
    if unfinished:
        return CheckResult("unknown", f"The model did not finish a {min(unfinished)} call with {call.kind}.")
    return _PASSED


def _check_forced_text(server: Server, text: str) -> CheckResult:
    request = _asking("Say anything.") | {"tools": load_corpus().tools, "tool_choice": "auto"}
    request |= {"structured_outputs": {"choice": [text]}, "max_tokens": len(text) + 2}
    outputs = chat_in_modes(server, request, ALL_MODES)
    if difference := streaming_difference(outputs):
        return CheckResult("fail", difference)
    if not all(output.is_finished and not output.lacks_answer for output in outputs.values()):
        return CheckResult("unknown", "The model did not finish a response.")
    if len({(output.content.strip(), *output.parsed_calls) for output in outputs.values()}) > 1:
        return CheckResult("unknown", "The responses differ, but the model did not write the same tokens each time.")
    return _PASSED


def _check_free_choice(server: Server) -> CheckResult:
    """Whether and how well the model calls the tool is not checked."""
    [tool] = load_corpus().tools
    outputs = chat_in_modes(server, _asking(_PROMPT) | {"tools": [tool]}, (WHOLE, STREAMED))
    for output in outputs.values():
        if output.is_finished and not output.calls and _contains_tool_call(output.content, tool["function"]["name"]):
            return CheckResult("fail", f"A well-formed call was returned as text: {output.shown()}")
    difference = streaming_difference(outputs) if outputs[WHOLE].calls else None
    return CheckResult("fail", difference) if difference else _PASSED


def _contains_tool_call(content: str, name: str) -> bool:
    try:
        marked = _MARKED_CALL.search(content)
        call = json.JSONDecoder().raw_decode(content, marked.end())[0] if marked else {}
    except (ValueError, RecursionError):
        return False
    return call.get("name") == name and "arguments" in call
