"""End to end: `make run`, then real clients query the real model. The tests share one stack and run in order."""

import json
import os
import subprocess
from pathlib import Path

import openai
import pytest

from serving.catalog.recipes import load_recipe
from testkit.terminal import patchbay, running_stack, survivors
from tests.plugins.transformers_reference import greedy_tokens

ROOT = Path(__file__).parents[2]
CHECKPOINT = load_recipe("demo").checkpoint
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "PATCHBAY_API"))}
    with running_stack(["make", "run", "PORT={port}"], tmp_path_factory.mktemp("run"), environment, ROOT) as stack:
        yield stack


@pytest.fixture
def client(stack):
    stack.wait_for("demo is ready")
    with openai.OpenAI(base_url=f"{stack.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_a_model_that_is_loading_gets_503_with_retry_after(stack):
    stack.wait_for("Starting demo")
    with (
        openai.OpenAI(base_url=f"{stack.url}/v1", api_key="none", max_retries=0) as client,
        pytest.raises(openai.InternalServerError) as error,
    ):
        client.chat.completions.create(model="demo", messages=QUESTION)
    assert error.value.status_code == 503
    assert int(error.value.response.headers["retry-after"]) > 0


def test_the_printed_curl_line_works(stack):
    stack.wait_for("What is the capital")
    line = next(line for line in stack.output.splitlines() if line.startswith("curl "))
    response = json.loads(subprocess.run(["sh", "-c", line], capture_output=True, check=True).stdout)
    assert "Paris" in response["choices"][0]["message"]["content"]


def test_the_openai_client_gets_the_same_answer_streamed_and_not(client):
    request = {"model": "demo", "messages": QUESTION, "temperature": 0, "max_tokens": 12}
    whole = client.chat.completions.create(**request).choices[0].message.content
    pieces = [chunk.choices[0].delta.content or "" for chunk in client.chat.completions.create(**request, stream=True)]
    assert "Paris" in whole
    assert "".join(pieces) == whole
    assert len(pieces) > 3


def test_a_stream_that_asked_for_no_usage_gets_none_and_is_in_the_ledger(stack, client):
    def total():
        return json.loads(patchbay("usage", "--url", stack.url, "--json").stdout)["total"]

    before = total()
    request = {"model": "default", "messages": QUESTION, "max_tokens": 3, "extra_body": {"ignore_eos": True}}
    chunks = client.chat.completions.create(**request, stream=True)
    assert {(chunk.usage, len(chunk.choices)) for chunk in chunks} == {(None, 1)}
    added = {name: count - before[name] for name, count in total().items()}
    assert (added["requests"], added["output_tokens"], added["estimated_requests"]) == (1, 3, 0)


def test_completions_answer_to_the_checkpoint_id_too(client):
    request = {"model": CHECKPOINT, "prompt": "One, two, three,", "temperature": 0, "max_tokens": 4}
    assert "four" in client.completions.create(**request).choices[0].text
    assert "four" in "".join(chunk.choices[0].text for chunk in client.completions.create(**request, stream=True))
    assert "demo" in [model.id for model in client.models.list()]


def test_greedy_tokens_match_transformers(client, stock_python):
    # Sent as one batch. The long prompt spans several cache blocks.
    prompts = ["The history of the bicycle began", "def fibonacci(n):", "The quick brown fox jumps over the dog. " * 9]
    response = client.completions.create(
        model="demo", prompt=prompts, temperature=0, max_tokens=24, extra_body={"return_token_ids": True}
    )
    served = [choice.token_ids for choice in sorted(response.choices, key=lambda choice: choice.index)]
    assert served == greedy_tokens(stock_python, CHECKPOINT, prompts, 24)


def test_ctrl_c_finishes_the_in_flight_request_and_leaves_no_process(stack, client):
    processes = stack.descendants()
    assert any("EngineCore" in " ".join(process.cmdline()) for process in processes)
    chunks = client.completions.create(
        model="demo", prompt="Once upon a time", max_tokens=30, stream=True, extra_body={"ignore_eos": True}
    )
    next(chunks)
    stack.press_ctrl_c()
    assert list(chunks)[-1].choices[0].finish_reason == "length"
    stack.process.wait(120)
    assert survivors(processes) == []
    assert "Traceback" not in stack.output
