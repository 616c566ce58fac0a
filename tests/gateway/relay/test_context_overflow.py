"""An overlong prompt gets each API's own error."""

import json

import openai
import pytest

from tests.gateway.fake_engine import responds
from tests.gateway.harness import chat

CONTEXT = "This model's maximum context length is 2048 tokens. However, "
TOO_LONG = CONTEXT + "your prompt contains 3000 input tokens"
CODE = "context_length_exceeded"


def rejects(message):
    return responds(400, json.dumps({"error": {"message": message, "code": 400}}).encode())


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (TOO_LONG, "3000 tokens > 2047"),
        (CONTEXT + "you requested 48 output tokens and your prompt contains 99999 characters", "2001 tokens > 2000"),
        ("Input length (2500) exceeds model's maximum context length (2048).", "2500 tokens > 2047"),
    ],
    ids=["tokens", "characters", "media"],
)
async def test_messages_says_that_the_prompt_is_too_long(gateway, engine, message, expected):
    engine.handler = rejects(message)
    for stream in (False, True):
        response = await gateway.post(chat(stream=stream), "/v1/messages")
        error = {"type": "invalid_request_error", "message": f"prompt is too long: {expected} maximum"}
        assert (response.status, response.error) == (400, error)


async def test_openais_apis_give_its_code(gateway, engine):
    engine.handler = rejects(TOO_LONG)
    whole = await gateway.post({"input": "Hi"}, "/v1/responses")
    for response in (whole, await gateway.post(chat()), await gateway.post(chat(stream=True))):
        assert (response.status, response.error["code"]) == (400, CODE)
    assert await gateway.used() == [0] * 6


async def test_a_responses_stream_fails_with_the_code(gateway, engine):
    engine.handler = rejects(TOO_LONG)
    response = await gateway.post({"input": "Hi", "stream": True}, "/v1/responses")
    last = json.loads(response.body.rpartition(b"data: ")[2])
    assert (response.status, last["type"], last["response"]["error"]["code"]) == (200, "response.failed", CODE)
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="none") as client:
        with pytest.raises(openai.APIError) as raised:
            async with client.responses.stream(model="m", input="Hi") as stream:
                await stream.until_done()
    assert raised.value.code == CODE


async def test_an_error_that_only_quotes_the_wording_passes_through(gateway, engine):
    engine.handler = rejects(f"Unknown tool: {TOO_LONG}")
    assert (await gateway.post(chat())).error["code"] == 400
