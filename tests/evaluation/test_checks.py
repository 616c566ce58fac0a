"""The checks against a fake server with injected faults, and `patchbay eval` with bad input."""

import contextlib
import json
import threading
from socketserver import StreamRequestHandler, TCPServer
from unittest import mock

import pytest
from typer.testing import CliRunner

from serving.catalog.recipes import load_recipe
from serving.catalog.references import load_reference
from serving.cli.app import build_app
from serving.engine.ports import reserved_port
from serving.errors import CouldNotTellError, UsageError
from serving.evaluation.checks import CheckResult, EvalTarget
from serving.evaluation.html_report import render_html
from serving.evaluation.render import verdict_lines
from serving.evaluation.responses import MalformedResponseError, decode_events
from serving.evaluation.runner import CHECKS, Evaluation, evaluate
from serving.evaluation.server import HttpStatusError, Server, address_of
from testkit.terminal import patchbay

DEMO_REFERENCE = load_recipe("demo").reference
OSLO = '{"city": "Oslo"}'


def chat_response(body, content="", arguments=None, finish=None, reasoning=None):
    calls = [{"index": 0, "function": {"name": "get_weather", "arguments": arguments}}] if arguments else []
    fields = {"content": content, "reasoning": reasoning, "tool_calls": calls}
    choice = {"delta" if body.get("stream") else "message": fields, "token_ids": [1]}
    response = {"choices": [choice | {"finish_reason": finish or ("tool_calls" if calls else "stop")}]}
    return [response] if body.get("stream") else response


def with_auto_tool_choice(answer):
    return lambda body: chat_response(body, arguments=OSLO) if "tool_choice" in body else answer(body)


@pytest.mark.parametrize(
    ("check", "answer", "outcome", "message"),
    [
        ("schemas", lambda body: chat_response(body, OSLO), "pass", ""),
        (
            "schemas",
            lambda body: chat_response(body, OSLO[1:] if body.get("stream") else OSLO),
            "fail",
            "A streaming response",
        ),
        ("schemas", lambda body: chat_response(body, "{  ", finish="length"), "unknown", "did not finish"),
        ("tools", with_auto_tool_choice(lambda body: chat_response(body, "It is cold.")), "pass", ""),
        (
            "tools",
            with_auto_tool_choice(lambda body: chat_response(body, '<tool_call>{"name": get_weather')),
            "pass",
            "",
        ),
        ("tools", lambda body: chat_response(body, arguments="2017"), "fail", "2017"),
        ("tools", lambda body: chat_response(body, OSLO), "fail", "violates its grammar"),
        (
            "tools",
            with_auto_tool_choice(
                lambda body: chat_response(body, f'<tool_call>\n{{"name": "get_weather", "arguments": {OSLO}}}')
            ),
            "fail",
            "returned as text",
        ),
        (
            "tools",
            with_auto_tool_choice(lambda body: chat_response(body, arguments=OSLO + "}" * body.get("stream", 0))),
            "fail",
            "The same tokens",
        ),
    ],
)
def test_structured_output_fails_only_for_server_bugs(fake_target, check, answer, outcome, message):
    result = CHECKS[check].run(fake_target(lambda _, body: answer(body)))
    assert result.outcome == outcome
    assert message in result.summary


@pytest.mark.parametrize(
    ("stream", "outcome"),
    [
        ("data: {first}\n\ndata: {last}\n\ndata: [DONE]\n\n", "pass"),
        (": keep-alive\r\n\r\nid: 1\r\ndata:{first}\r\n\r\ndata: {last}\r\n\r\n", "pass"),
        ("dada: {first}\n\ndata: {last}\n\n", "unknown"),
        ("data: {first}\n\ndata: {last}", "unknown"),
        ("{last}", "unknown"),
    ],
    ids=["plain", "comments and CRLF", "corrupt line", "truncated", "not SSE"],
)
def test_a_malformed_event_stream_is_not_a_wrong_answer(fake_target, stream, outcome):
    first = json.dumps({"choices": [{"delta": {"content": OSLO[:5]}}]})
    last = json.dumps({"choices": [{"delta": {"content": OSLO[5:]}, "finish_reason": "stop"}]})
    events = stream.format(first=first, last=last)
    evaluation = evaluate(fake_target(lambda _, body: events if body.get("stream") else chat_response(body, OSLO)))
    assert evaluation.results["schemas"].outcome == outcome


def test_event_data_is_decoded_as_strict_utf_8():
    assert decode_events("/", 'data: "Tromsø"\n\n'.encode(), str) == ["Tromsø"]
    with pytest.raises(MalformedResponseError):
        decode_events("/", b'data: "Troms\xf8"\n\n', str)


@pytest.mark.parametrize("check", ["schemas", "tools"])
@pytest.mark.parametrize(("written", "outcome"), [("Hm.<|im_end|>", "unknown"), (f"Hm.</think>{OSLO}", "fail")])
def test_a_reasoning_only_response_fails_if_its_tokens_contain_the_answer(fake_target, check, written, outcome):
    def answer(path, body):
        return {"prompt": written} if path == "/detokenize" else chat_response(body, reasoning="Hm.")

    assert CHECKS[check].run(fake_target(answer)).outcome == outcome


@pytest.mark.parametrize(("reasoning", "outcome"), [(OSLO, "fail"), ("Which city?", "unknown"), ("", "unknown")])
def test_reasoning_fails_the_schema_check_only_if_it_is_the_answer(fake_target, reasoning, outcome):
    def answer(path, body):
        return {"prompt": reasoning} if path == "/detokenize" else chat_response(body, reasoning=reasoning)

    assert CHECKS["schemas"].run(fake_target(answer)).outcome == outcome


@pytest.mark.parametrize("check", ["image", "sound"])
@pytest.mark.parametrize(
    ("logprobs", "outcome"), [((-1, -1.01, -3), "pass"), ((-1, -1, -1), "fail"), ((-1, -2, -3), "unknown")]
)
def test_the_output_must_depend_on_the_media(fake_target, check, logprobs, outcome):
    positions = iter({"top_logprobs": [{"token": "Red", "logprob": logprob}]} for logprob in logprobs)
    target = fake_target(lambda *_: {"choices": [{"logprobs": {"content": [next(positions)]}}]})
    assert CHECKS[check].run(target).outcome == outcome


def test_the_audio_check_is_absent_for_a_gemma_with_no_audio_tower():
    message = "Audio input was provided but the model 'gemma-4' does not have an audio tower."
    server = mock.Mock(**{"chat.side_effect": HttpStatusError("/v1/chat/completions", 400, message)})
    assert CHECKS["sound"].run(EvalTarget(server, None)).outcome == "absent"


@pytest.mark.parametrize(("proposed", "accepted", "outcome"), [(100, 60, "pass"), (100, 2, "fail"), (0, 0, "unknown")])
def test_the_draft_acceptance_rate_comes_from_counter_deltas(fake_target, proposed, accepted, outcome):
    line = 'vllm:spec_decode_num_{}_tokens_total{{model_name="m"}} {:.1f}\n'
    pages = iter(line.format("draft", 900 + n * proposed) + line.format("accepted", 800 + n * accepted) for n in (0, 1))
    target = fake_target(lambda path, _: next(pages) if path == "/metrics" else 404 if "status" in path else {})
    assert CHECKS["draft"].run(target).outcome == outcome


@pytest.mark.parametrize(
    ("error", "has_reference", "outcome"),
    [(0.05, False, "pass"), (0.3, False, "unknown"), (0.3, True, "fail"), (2, False, "fail")],
)
def test_without_a_reference_only_a_large_decode_error_fails(fake_target, error, has_reference, outcome):
    def respond(path, body):
        if path == "/tokenize":
            return {"tokens": [7] * 20}
        count = body["max_tokens"]
        decoded = {"token_ids": [7] * count, "logprobs": {"token_logprobs": [-1 - error] * count}}
        scored = [{"prompt_logprobs": [{7: {"logprob": -1}}] * len(prompt)} for prompt in body["prompt"]]
        return {"choices": [each | decoded | {"index": index} for index, each in enumerate(scored)]}

    target = fake_target(respond, reference=load_reference(DEMO_REFERENCE) if has_reference else None)
    assert CHECKS["decoding"].run(target).outcome == outcome


@pytest.mark.parametrize(
    ("response", "verdict"), [(500, "fail"), (503, "unknown"), (400, "unknown"), ("<p>", "unknown")]
)
def test_a_check_that_cannot_run_never_passes(fake_target, response, verdict):
    evaluation = evaluate(fake_target(lambda *_: response))
    assert evaluation.verdict == verdict
    assert {result.outcome for result in evaluation.results.values()} <= {verdict, "unknown"}


@pytest.mark.parametrize(
    ("logprob", "status"), [(-20, 1), (-9999, 1), (-3e38, 1), (-1e300, 3), (-1.7e308, 3), (float("nan"), 3), ("-1", 3)]
)
def test_a_logprob_outside_float32_is_malformed_and_not_a_failure(fake_target, tmp_path, logprob, status):
    def respond(path, body):
        if "prompt_logprobs" in body:
            scores = ([{token: {"logprob": logprob}} for token in prompt] for prompt in body["prompt"])
            return {"choices": [{"index": n, "prompt_logprobs": each} for n, each in enumerate(scores)]}
        start = {"data": [{"id": "m"}], "tokens": first.ids, "prompt": first.text}
        return start if path != "/tokenize" or body["prompt"] == "Hello" else 503

    first = load_reference(DEMO_REFERENCE).texts[0]
    arguments = ["--url", str(fake_target(respond).server.address), "--json", "--html", tmp_path / "page.html"]
    done = CliRunner().invoke(build_app(), ["eval", "--reference", DEMO_REFERENCE, *arguments])
    outcomes = {part["name"]: part["outcome"] for part in json.loads(done.stdout)["parts"]}
    assert (done.exit_code, outcomes["texts"]) == (status, "fail" if status == 1 else "unknown")


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (b"HTTP/1.1 200 OK\r\n\r\n", "64 MiB"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: " + b"9" * 20 + b"\r\n\r\n", "64 MiB"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: " + b"9" * 30 + b"\r\n\r\n", "bad Content-Length"),
        (b"SSH-2.0\r\n\r\n", "SSH-2.0"),
        (b"SSH-2.0\r\n", "buffer too long"),
    ],
)
def test_an_endless_response_is_truncated(head, message):
    class Endless(StreamRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError):
                self.wfile.write(head)
                for _ in range(200):
                    self.wfile.write(b" " * 2**20)

    with TCPServer(("127.0.0.1", 0), Endless) as tcp:
        threading.Thread(target=tcp.handle_request).start()
        with pytest.raises(CouldNotTellError, match=rf"\A.*{message}.*\Z"):
            Server(address_of(f"127.0.0.1:{tcp.server_address[1]}")).tokenize("Hello")


def test_the_html_report_escapes_names_and_responses():
    target = EvalTarget(Server(address_of("host:1"), model="<script>"), load_reference(DEMO_REFERENCE))
    page = render_html(Evaluation(target, {"texts": CheckResult("fail", "<img src=x>", gaps=[0, 0.5])}))
    assert "<script" not in page and "<img" not in page
    assert "&lt;img src=x&gt;" in page


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (401, "needs a valid key"),
        ("<html>", "is not a vLLM server"),
        ({"data": [{"id": "demo"}]}, "Malformed response from /tokenize"),
    ],
)
def test_an_unusable_server_gives_a_one_line_error_and_no_verdict(fake_target, response, message):
    target = fake_target(lambda path, _: "<html>" if path == "/tokenize" else response)
    done = patchbay("eval", "demo", "--json", "--url", target.server.address)
    [line] = done.stderr.splitlines()
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (3, "unknown")
    assert message in line


def test_the_error_for_an_unreachable_server_has_its_address():
    with reserved_port() as port:
        error = CliRunner().invoke(build_app(), ["eval", "--url", f"127.0.0.1:{port}"]).exception
    assert (error.exit_code, f"No server answers at http://127.0.0.1:{port}" in str(error)) == (3, True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:5000], "not whole JSON"),
        (lambda _: "", "not whole JSON"),
        (lambda _: "[]", "is no reference"),
        (lambda text: text.replace('"format":1', '"format":3'), "has format 3"),
        (lambda text: text.replace('"logprobs":[', '"logprobs":[-1,', 1), "do not match the tokens"),
        (lambda text: text.replace('"logprobs":[', '"logprobs":[NaN,', 1), "finite"),
    ],
)
def test_a_corrupt_reference_is_rejected_in_one_line(tmp_path, damage, message):
    (tmp_path / "r.json").write_text(damage(DEMO_REFERENCE.read_text()))
    with pytest.raises(UsageError, match=f"^[^\n]*r.json.*{message}[^\n]*$"):
        load_reference(tmp_path / "r.json")


@pytest.mark.parametrize("fp8_prefill", [False, True])
def test_the_verdict_notes_a_reference_made_with_fp8_prefill(fp8_prefill):
    reference = load_reference(DEMO_REFERENCE).model_copy(update={"fp8_prefill": fp8_prefill})
    lines = verdict_lines(Evaluation(EvalTarget(Server(address_of("localhost")), reference), {}))
    assert ("PATCHBAY_FP8_PREFILL=1" in lines[-1]) == fp8_prefill
