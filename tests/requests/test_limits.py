"""No request crashes the engine or gets an internal error. Runs the real CPU engine behind the gateway."""

import json
import os
import re
from types import SimpleNamespace

import openai
import pytest
from huggingface_hub import snapshot_download

from serving.catalog.recipes import load_recipe
from testkit.terminal import PATCHBAY, running_stack
from tests.requests import fuzz

pytestmark = pytest.mark.move

# One narrow layer of random weights, so that the time goes to the handling of requests.
TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TINY |= {"num_key_value_heads": 2, "head_dim": 32}
OPTIONS = {"load-format": "dummy", "max-model-len": 1024, "enable-auto-tool-choice": True, "tool-call-parser": "hermes"}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    snapshot_download(
        load_recipe("demo").checkpoint, allow_patterns=["*config.json", "tokenizer.json"], local_dir=folder
    )
    config = json.loads((folder / "config.json").read_text()) | TINY
    # The tokenizer's last id has no row.
    config["vocab_size"] -= 1
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tiny.yaml").write_text(f"checkpoint: {folder}\noptions: {json.dumps(OPTIONS)}\ngpus:\n  cpu:\n")
    command = [*PATCHBAY, "up", folder / "tiny.yaml", "--port", "{port}"]
    with running_stack(command, folder, os.environ | {"OMP_NUM_THREADS": "1"}) as stack:
        stack.wait_for("tiny is ready")
        with openai.OpenAI(base_url=f"{stack.url}/v1", api_key="none", max_retries=0) as client:
            log = re.search("Log: (.+)", stack.output)[1]
            yield SimpleNamespace(url=stack.url, client=client, log=log, rows=config["vocab_size"])


def complete(engine, stream=False, **fields):
    return engine.client.completions.create(model="tiny", prompt="Hi", max_tokens=2, stream=stream, extra_body=fields)


def ids(count):
    return list(range(100, 100 + count))


@pytest.mark.parametrize(
    ("fields", "limit", "message"),
    [
        (lambda count: {"logit_bias": dict.fromkeys(ids(count), 1)}, 1024, "logit_bias has 1025 .* limit is 1024"),
        (lambda count: {"allowed_token_ids": ids(count)}, 1024, "allowed_token_ids has 1025 .* limit is 1024"),
        (lambda count: {"bad_words": ["1" * count]}, 1024, "bad word tokens: 1025. The max is 1024"),
        (lambda seed: {"seed": seed, "n": 2}, 2**63 - 2, f"seed is above its limit of {2**63 - 2}"),
        (lambda count: {"top_k": count}, 2**63 - 1, f"top_k.* less than or equal to {2**63 - 1}"),
        (lambda count: {"stream_interval": count}, 2**63 - 1, f"stream_interval.* or equal to {2**63 - 1}"),
        (lambda priority: {"priority": priority}, 2**63 - 1, f"less than or equal to {2**63 - 1}"),
        (lambda count: {"allowed_token_ids": [100], "stop_token_ids": [100], "min_tokens": count}, 0, "has no token"),
    ],
    ids=[
        "logit_bias",
        "allowed",
        "bad_words",
        "seed",
        "top_k",
        "stream_interval",
        "priority",
        "all masked",
    ],
)
def test_a_value_at_its_limit_is_served_and_the_next_is_rejected(engine, fields, limit, message):
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match=message):
            complete(engine, stream, **fields(limit + 1))
    assert complete(engine, **fields(limit)).usage.completion_tokens > 0


def test_a_token_without_a_row_in_the_model_is_rejected(engine):
    last = complete(engine, prompt=[engine.rows - 1], echo=True)
    assert last.usage.prompt_tokens == 1
    with pytest.raises(openai.BadRequestError, match=f"the limit is {engine.rows - 1}"):
        complete(engine, True, prompt=[engine.rows])


def test_stop_ids_have_a_limit_only_with_min_tokens(engine):
    with pytest.raises(openai.BadRequestError, match=r"stop_token_ids has 129 .* limit is 128"):
        complete(engine, stop_token_ids=ids(128), min_tokens=1)
    response = complete(engine, stop_token_ids=ids(2000), allowed_token_ids=[2099])
    assert (response.choices[0].finish_reason, response.usage.completion_tokens) == ("stop", 1)


def test_a_nan_bias_is_rejected(engine):
    with pytest.raises(openai.BadRequestError, match="logit_bias takes numbers"):
        complete(engine, logit_bias={"100": "NaN"})


@pytest.mark.parametrize("penalty", [5e-324, 1e308])
def test_a_penalty_beyond_float32_leaves_the_masks_in_force(engine, penalty):
    response = complete(engine, repetition_penalty=penalty, allowed_token_ids=[500], return_token_ids=True)
    assert response.choices[0].token_ids == [500, 500]


def test_a_grammar_that_no_allowed_token_fits_gets_a_400(engine):
    with pytest.raises(openai.BadRequestError, match="no token fits"):
        complete(engine, structured_outputs={"choice": ["red"]}, allowed_token_ids=[500])


@pytest.mark.parametrize(
    "fields",
    [
        {"stop": ["\n", "END"]},
        {"bad_words": ["red"], "stop_token_ids": [500], "min_tokens": 1},
        {"logit_bias": {"500": 1}, "allowed_token_ids": [500, 600], "seed": 1, "n": 2},
        {"structured_outputs": {"choice": ["red", "green"]}},
    ],
    ids=" ".join,
)
def test_streaming_validation_accepts_what_a_non_streaming_request_may_set(engine, fields):
    chat = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "extra_body": fields}
    for stream in (complete(engine, True, **fields), engine.client.chat.completions.create(stream=True, **chat)):
        assert [choice for chunk in stream for choice in chunk.choices][-1].finish_reason in ("stop", "length")


async def test_no_fuzzed_request_gets_an_internal_error(engine):
    results = await fuzz.run(engine.url, "tiny", fuzz.read_schemas(engine.log), range(400), seed=1, concurrency=8)
    assert (results.failures, results.alive) == ([], True)
    assert all(results.counts[route, "200"] > 10 and results.counts[route, "400"] > 10 for route in fuzz.ROUTES), (
        results
    )
