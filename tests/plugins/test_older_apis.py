"""What the API middleware adds for the older vLLM release, in front of a substitute for its routes.

`REQUESTS_PYTHON` runs tests/requests/test_apis.py against the release itself.
"""

import json

import httpx2
import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse, StreamingResponse

from serving.plugins.apis.features import EngineFeatures
from serving.plugins.apis.middleware import ApiMiddleware

OLDER = EngineFeatures(
    chat_fields=frozenset(),
    responses_fields=frozenset(["input", "tools", "stream", "parallel_tool_calls", "previous_response_id"]),
    messages_fields=frozenset(),
    context_length=1000,
    custom_tools=False,
    hosted_tools=False,
    tool_references=False,
)
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}
CALL = {"type": "function_call", "id": "1", "call_id": "c", "name": "patch", "arguments": '{"input": "aa"}'}
RESPONSE = {"id": "r", "status": "completed", "output": [CALL, CALL | {"call_id": "d"}]}


def events():
    for index, call in enumerate(RESPONSE["output"]):
        yield {"type": "response.output_item.added", "output_index": index, "item": call | {"arguments": ""}}
        yield {"type": "response.function_call_arguments.delta", "output_index": index, "delta": call["arguments"]}
        yield {"type": "response.output_item.done", "output_index": index, "item": call}
    yield {"type": "response.completed", "response": RESPONSE | {"output": [CALL | {"call_id": "renamed"}]}}


@pytest.fixture
async def client():
    received = []

    async def routes(scope, receive, send):
        received.append(body := await Request(scope, receive).json())
        reply = JSONResponse(RESPONSE)
        if body.get("stream"):
            lines = (f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events())
            reply = StreamingResponse(lines, media_type="text/event-stream")
        await reply(scope, receive, send)

    transport = httpx2.ASGITransport(ApiMiddleware(routes, lambda: OLDER))
    async with httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1/v1") as client:
        client.received = received
        yield client


async def test_a_custom_tool_is_a_function_to_vllm_and_itself_to_the_client(client):
    request = {"input": "Go", "tools": [PATCH], "stream": True, "parallel_tool_calls": False}
    lines = (await client.post("/responses", json=request)).text.splitlines()
    sent = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    assert [(event["sequence_number"], event["type"].removeprefix("response.")) for event in sent] == [
        (0, "output_item.added"),
        (1, "custom_tool_call_input.delta"),
        (2, "custom_tool_call_input.done"),
        (3, "output_item.done"),
        (4, "completed"),
    ]
    [call] = sent[-1]["response"]["output"]
    assert (call["type"], call["call_id"], call["input"]) == ("custom_tool_call", "c", "aa")
    [tool] = client.received[0]["tools"]
    assert (tool["type"], tool["description"][-2:]) == ("function", "a+")
    result = {"type": "custom_tool_call_output", "call_id": "c", "output": "Done"}
    await client.post("/responses", json={"input": [result], "previous_response_id": "r"})
    _, call, result = client.received[1]["input"]
    assert (call["arguments"], result["type"]) == (CALL["arguments"], "function_call_output")
