"""Run by the SDKs' interpreter with a gateway's URL and a model: each SDK runs one tool loop, streamed and not.

A loop passes if the tool gets exactly the nested argument that was asked for, and the answer has the tool's result.
"""

import asyncio
import os
import sys
import time
import traceback

import agents
import anthropic
import openai
import pydantic_ai
from pydantic import BaseModel, StrictBool, StrictInt
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.vllm import VLLMProvider

URL, MODEL, *ONLY = sys.argv[1:]
KEY = os.environ["PATCHBAY_API_KEYS"]
# A model of this size needs the arguments spelled out.
QUESTION = 'Call book_trip with city "Oslo" and seat {"row": 12, "window": true}. Then tell me the booking code.'
CODE = "ZX481"
MAX_TOKENS, MAX_TURNS = 80, 3


class Seat(BaseModel):
    row: StrictInt
    window: StrictBool


class Trip(BaseModel):
    """Book a trip."""

    city: str
    seat: Seat


booked = []


def book_trip(city: str, seat: Seat) -> str:
    """Book a trip."""
    booked.append(Trip(city=city, seat=seat))
    return f"Booked. The booking code is {CODE}."


def openai_client():
    return openai.AsyncOpenAI(base_url=f"{URL}/v1", api_key=KEY, max_retries=0)


async def openai_chat(stream):
    completions, messages = openai_client().chat.completions, [{"role": "user", "content": QUESTION}]
    request = {"model": MODEL, "temperature": 0, "max_completion_tokens": MAX_TOKENS, "messages": messages}
    request["tools"] = [openai.pydantic_function_tool(Trip, name="book_trip")]
    for _ in range(MAX_TURNS):
        if stream:
            async with completions.stream(**request) as events:
                completion = await events.get_final_completion()
        else:
            completion = await completions.parse(**request)
        messages.append(message := completion.choices[0].message)
        if not message.tool_calls:
            break
        for call in message.tool_calls:
            result = book_trip(**dict(call.function.parsed_arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content


async def openai_responses(stream):
    responses, items = openai_client().responses, [{"role": "user", "content": QUESTION}]
    request = {"model": MODEL, "temperature": 0, "max_output_tokens": MAX_TOKENS, "input": items}
    request["tools"] = [openai.pydantic_function_tool(Trip, name="book_trip")]
    for _ in range(MAX_TURNS):
        if stream:
            async with responses.stream(**request) as events:
                response = await events.get_final_response()
        else:
            response = await responses.parse(**request)
        items += response.output
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            break
        for call in calls:
            result = book_trip(**dict(call.parsed_arguments))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    return response.output_text


def anthropic_client():
    return anthropic.Anthropic(base_url=URL, api_key=KEY, max_retries=0)


async def anthropic_messages(stream):
    api, messages = anthropic_client().messages, [{"role": "user", "content": QUESTION}]
    request = {"model": MODEL, "max_tokens": MAX_TOKENS, "messages": messages, "extra_body": {"temperature": 0}}
    request["tools"] = [(tool := anthropic.beta_tool(book_trip)).to_dict()]
    for _ in range(MAX_TURNS):
        if stream:
            with api.stream(**request) as events:
                blocks = events.get_final_message().content
        else:
            blocks = api.create(**request).content
        if not (calls := [block for block in blocks if block.type == "tool_use"]):
            break
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": tool.call(call.input)} for call in calls]
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
    return "".join(block.text for block in blocks if block.type == "text")


async def anthropic_runner(stream):
    """It sends only its new messages, unless the server rejects its `thread` field."""
    runner = anthropic_client().beta.messages.tool_runner(
        model=MODEL,
        max_tokens=MAX_TOKENS,
        max_iterations=MAX_TURNS,
        messages=[{"role": "user", "content": QUESTION}],
        tools=[anthropic.beta_tool(book_trip)],
        stream=stream,
        extra_body={"temperature": 0},
    )
    return "".join(block.text for block in runner.until_done().content if block.type == "text")


async def openai_agents(stream):
    agent = agents.Agent(
        name="booker",
        model=agents.OpenAIResponsesModel(MODEL, openai_client()),
        model_settings=agents.ModelSettings(temperature=0, max_tokens=MAX_TOKENS),
        tools=[agents.function_tool(book_trip)],
    )
    if not stream:
        return (await agents.Runner.run(agent, QUESTION, max_turns=MAX_TURNS)).final_output
    result = agents.Runner.run_streamed(agent, QUESTION, max_turns=MAX_TURNS)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def pydantic_ai_chat(stream):
    model = OpenAIChatModel(MODEL, provider=VLLMProvider(openai_client=openai_client()))
    agent = pydantic_ai.Agent(model, tools=[book_trip], model_settings={"temperature": 0, "max_tokens": MAX_TOKENS})
    limits = pydantic_ai.UsageLimits(request_limit=MAX_TURNS)
    if not stream:
        return (await agent.run(QUESTION, usage_limits=limits)).output
    async with agent.run_stream_events(QUESTION, usage_limits=limits) as events:
        return [event async for event in events][-1].result.output


async def passes(loop, stream):
    booked.clear()
    start, answer = time.monotonic(), None
    try:
        answer = await loop(stream)
    except Exception:  # noqa: BLE001 - the other loops still run
        traceback.print_exc(limit=-2)
    passed = booked == [Trip(city="Oslo", seat=Seat(row=12, window=True))] and CODE in (answer or "")
    title = f"{loop.__name__}, {'streamed' if stream else 'whole'}"
    print(f"{'pass' if passed else 'FAIL'}  {title:29}{time.monotonic() - start:4.0f} s  {answer!r}", flush=True)
    if not passed:
        print(f"      The tool got {booked}.", flush=True)
    return passed


async def main():
    agents.set_tracing_disabled(True)
    pydantic_ai.Agent.instrument_all(False)
    loops = (openai_chat, openai_responses, anthropic_messages, anthropic_runner, openai_agents, pydantic_ai_chat)
    chosen = [loop for loop in loops if not ONLY or loop.__name__ in ONLY]
    if len(chosen) < len(set(ONLY)):
        sys.exit(f"The loops are {', '.join(loop.__name__ for loop in loops)}.")
    sys.exit(not all([await passes(loop, stream) for loop in chosen for stream in (False, True)]))


asyncio.run(main())
