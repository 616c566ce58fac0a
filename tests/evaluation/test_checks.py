"""What the parts make of a server with an injected fault, and what `patchbay eval` makes of bad input."""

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
from serving.evaluation.runner import CHECKS, Evaluation, evaluate
from serving.evaluation.server import HttpStatusError, Server, address_of
from testkit.terminal import patchbay

FILE = load_recipe("demo").reference
OSLO = '{"city": "Oslo"}'


def said(body, content="", arguments=None, finish=None, reasoning=None):
    calls = [{"index": 0, "function": {"name": "get_weather", "arguments": arguments}}] if arguments else []
    message = {"content": content, "reasoning": reasoning, "tool_calls": calls}
    choice = {"delta" if body.get("stream") else "message": message, "token_ids": [1]}
    reply = {"choices": [choice | {"finish_reason": finish or ("tool_calls" if calls else "stop")}]}
    return [reply] if body.get("stream") else reply


def when_free(answer):
    return lambda body: said(body, arguments=OSLO) if "tool_choice" in body else answer(body)


@pytest.mark.parametrize(
    ("part", "answer", "outcome", "words"),
    [
        ("schemas", lambda body: said(body, OSLO), "pass", ""),
        ("schemas", lambda body: said(body, OSLO[1:] if body.get("stream") else OSLO), "fail", "streamed"),
        ("schemas", lambda body: said(body, "{  ", finish="length"), "unknown", "did not finish"),
        ("tools", when_free(lambda body: said(body, "It is cold.")), "pass", ""),
        ("tools", when_free(lambda body: said(body, '<tool_call>{"name": get_weather')), "pass", ""),
        ("tools", lambda body: said(body, arguments="2017"), "fail", "2017"),
        ("tools", lambda body: said(body, OSLO), "fail", "not what its grammar allows"),
        (
            "tools",
            when_free(lambda body: said(body, f'<tool_call>\n{{"name": "get_weather", "arguments": {OSLO}}}')),
            "fail",
            "came as text",
        ),
        (
            "tools",
            when_free(lambda body: said(body, arguments=OSLO + "}" * body.get("stream", 0))),
            "fail",
            "The same tokens",
        ),
    ],
)
def test_only_the_servers_share_of_a_structured_answer_is_judged(faking, part, answer, outcome, words):
    result = CHECKS[part].run(faking(lambda _, body: answer(body)))
    assert result.outcome == outcome
    assert words in result.summary


@pytest.mark.parametrize("part", ["schemas", "tools"])
@pytest.mark.parametrize(("written", "outcome"), [("Hm.<|im_end|>", "unknown"), (f"Hm.</think>{OSLO}", "fail")])
def test_a_reply_that_is_only_a_thought_fails_if_its_tokens_hold_the_answer(faking, part, written, outcome):
    def answer(path, body):
        return {"prompt": written} if path == "/detokenize" else said(body, reasoning="Hm.")

    assert CHECKS[part].run(faking(answer)).outcome == outcome


@pytest.mark.parametrize("part", ["image", "sound"])
@pytest.mark.parametrize(
    ("logprobs", "outcome"), [((-1, -1.01, -3), "pass"), ((-1, -1, -1), "fail"), ((-1, -2, -3), "unknown")]
)
def test_a_reply_must_depend_on_its_media(faking, part, logprobs, outcome):
    places = iter({"top_logprobs": [{"token": "Red", "logprob": logprob}]} for logprob in logprobs)
    target = faking(lambda *_: {"choices": [{"logprobs": {"content": [next(places)]}}]})
    assert CHECKS[part].run(target).outcome == outcome


def test_a_gemma_with_no_audio_tower_takes_no_sound():
    said = "Audio input was provided but the model 'gemma-4' does not have an audio tower."
    server = mock.Mock(**{"chat.side_effect": HttpStatusError("/v1/chat/completions", 400, said)})
    assert CHECKS["sound"].run(EvalTarget(server, None)).outcome == "absent"


@pytest.mark.parametrize(("proposed", "accepted", "outcome"), [(100, 60, "pass"), (100, 2, "fail"), (0, 0, "unknown")])
def test_a_draft_is_judged_on_what_it_adds_to_its_counters(faking, proposed, accepted, outcome):
    line = 'vllm:spec_decode_num_{}_tokens_total{{model_name="m"}} {:.1f}\n'
    pages = iter(line.format("draft", 900 + n * proposed) + line.format("accepted", 800 + n * accepted) for n in (0, 1))
    target = faking(lambda path, _: next(pages) if path == "/metrics" else 404 if "status" in path else {})
    assert CHECKS["draft"].run(target).outcome == outcome


@pytest.mark.parametrize(
    ("error", "has_reference", "outcome"),
    [(0.05, False, "pass"), (0.3, False, "unknown"), (0.3, True, "fail"), (2, False, "fail")],
)
def test_without_a_floor_only_a_gross_error_in_decoding_is_a_fault(faking, error, has_reference, outcome):
    def behave(path, body):
        if path == "/tokenize":
            return {"tokens": [7] * 20}
        count = body["max_tokens"]
        decoded = {"token_ids": [7] * count, "logprobs": {"token_logprobs": [-1 - error] * count}}
        scored = [{"prompt_logprobs": [{7: {"logprob": -1}}] * len(prompt)} for prompt in body["prompt"]]
        return {"choices": [each | decoded | {"index": index} for index, each in enumerate(scored)]}

    target = faking(behave, reference=load_reference(FILE) if has_reference else None)
    assert CHECKS["decoding"].run(target).outcome == outcome


@pytest.mark.parametrize(("reply", "verdict"), [(500, "fail"), (503, "unknown"), (400, "unknown"), ("<p>", "unknown")])
def test_a_part_that_cannot_run_never_passes(faking, reply, verdict):
    evaluation = evaluate(faking(lambda *_: reply))
    assert evaluation.verdict == verdict
    assert {result.outcome for result in evaluation.results.values()} <= {verdict, "unknown"}


@pytest.mark.parametrize(
    ("logprob", "status"), [(-20, 1), (-9999, 1), (-3e38, 1), (-1e300, 3), (-1.7e308, 3), (float("nan"), 3), ("-1", 3)]
)
def test_any_float32_is_judged_and_nothing_else_is(faking, tmp_path, logprob, status):
    def behave(path, body):
        if "prompt_logprobs" in body:
            scores = ([{token: {"logprob": logprob}} for token in prompt] for prompt in body["prompt"])
            return {"choices": [{"index": n, "prompt_logprobs": each} for n, each in enumerate(scores)]}
        start = {"data": [{"id": "m"}], "tokens": first.ids, "prompt": first.text}
        return start if path != "/tokenize" or body["prompt"] == "Hello" else 503

    first = load_reference(FILE).texts[0]
    arguments = ["--url", str(faking(behave).server.address), "--json", "--html", tmp_path / "page.html"]
    done = CliRunner().invoke(build_app(), ["eval", "--reference", FILE, *arguments])
    outcomes = {part["name"]: part["outcome"] for part in json.loads(done.stdout)["parts"]}
    assert (done.exit_code, outcomes["texts"]) == (status, "fail" if status == 1 else "unknown")


@pytest.mark.parametrize(
    ("head", "words"),
    [
        (b"HTTP/1.1 200 OK\r\n\r\n", "64 MiB"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: " + b"9" * 30 + b"\r\n\r\n", "64 MiB"),
        (b"SSH-2.0\r\n", "SSH-2.0"),
    ],
)
def test_an_endless_reply_is_cut_off(head, words):
    class Endless(StreamRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError):
                self.wfile.write(head)
                for _ in range(200):
                    self.wfile.write(b" " * 2**20)

    with TCPServer(("127.0.0.1", 0), Endless) as tcp:
        threading.Thread(target=tcp.handle_request).start()
        with pytest.raises(CouldNotTellError, match=rf"\A.*{words}.*\Z"):
            Server(address_of(f"127.0.0.1:{tcp.server_address[1]}")).tokenize("Hello")


def test_the_page_keeps_names_and_replies_as_text():
    target = EvalTarget(Server(address_of("host:1"), model="<script>"), load_reference(FILE))
    page = render_html(Evaluation(target, {"texts": CheckResult("fail", "<img src=x>", gaps=[0, 0.5])}))
    assert "<script" not in page and "<img" not in page
    assert "&lt;img src=x&gt;" in page


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (401, "needs a valid key"),
        ("<html>", "is not a vLLM server"),
        ({"data": [{"id": "demo"}]}, "Malformed reply from /tokenize"),
    ],
)
def test_a_server_that_cannot_be_asked_gets_one_line_and_no_verdict(faking, reply, words):
    target = faking(lambda path, _: "<html>" if path == "/tokenize" else reply)
    done = patchbay("eval", "demo", "--json", "--url", target.server.address)
    [line] = done.stderr.splitlines()
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (3, "unknown")
    assert words in line


def test_a_server_that_is_down_is_named():
    with reserved_port() as port:
        error = CliRunner().invoke(build_app(), ["eval", "--url", f"127.0.0.1:{port}"]).exception
    assert (error.exit_code, f"No server answers at http://127.0.0.1:{port}" in str(error)) == (3, True)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:5000], "not whole JSON"),
        (lambda _: "", "not whole JSON"),
        (lambda _: "[]", "is no reference"),
        (lambda text: text.replace('"format":1', '"format":2'), "has format 2"),
        (lambda text: text.replace('"logprobs":[', '"logprobs":[-1,', 1), "do not match the tokens"),
        (lambda text: text.replace('"logprobs":[', '"logprobs":[NaN,', 1), "finite"),
    ],
)
def test_a_damaged_reference_is_refused_in_one_line(tmp_path, damage, words):
    (tmp_path / "r.json").write_text(damage(FILE.read_text()))
    with pytest.raises(UsageError, match=f"^[^\n]*r.json.*{words}[^\n]*$"):
        load_reference(tmp_path / "r.json")


@pytest.mark.parametrize("fp8_prefill", [False, True])
def test_a_floor_with_fp8_prefill_is_pointed_out(fp8_prefill):
    reference = load_reference(FILE).model_copy(update={"fp8_prefill": fp8_prefill})
    lines = verdict_lines(Evaluation(EvalTarget(Server(address_of("localhost")), reference), {}))
    assert ("PATCHBAY_FP8_PREFILL=1" in lines[-1]) == fp8_prefill
