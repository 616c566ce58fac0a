"""The gateway in front of real vLLM engines that serve the demo model."""

import asyncio
import json
import random
import re
import shutil
from collections import Counter
from pathlib import Path

import aiohttp
import anthropic
import openai
import pytest
from huggingface_hub import snapshot_download

from serving.catalog.recipes import load_recipe
from serving.catalog.references import load_reference
from serving.evaluation.checks import EvalTarget
from serving.evaluation.checks.chat_template import check_template
from serving.evaluation.server import Server, address_of
from testkit.checkpoints.random_models import CHATML
from testkit.engines.cpu import START_SECONDS
from tests.gateway.harness import chat, model, until

pytestmark = pytest.mark.slow

FRANCE = chat("What is the capital of France?", "demo", max_tokens=12)
# The engines share a few cores with each other and with the tests.
LONG_TIMEOUTS = {"health-interval": 0.5, "health-timeout": 60, "hang": 600, "guard-timeout": 600, "guard-recheck": 15}


@pytest.fixture
def start_gateway(serve, cleanup):
    async def start(engines, states=("serving", "serving"), **settings):
        models, keys = {"demo": model(*engines, recipe="demo", **settings)}, {"a": {"key": "sk-a", "admin": True}}
        gateway = await serve(models=models, keys=keys, key="sk-a", checks=LONG_TIMEOUTS)

        async def checked():
            for engine in engines:
                assert engine.process.poll() is None, engine.process.log_tail()
            return all(await gateway.replicas("check"))

        await until(checked, START_SECONDS, pause=0.5)
        assert await gateway.replicas("state") == list(states)
        options = {"api_key": "sk-a", "max_retries": 0, "timeout": 600}
        gateway.openai = await cleanup.enter_async_context(openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", **options))
        gateway.anthropic = await cleanup.enter_async_context(anthropic.AsyncAnthropic(base_url=gateway.url, **options))
        return gateway

    return start


async def test_each_api_answers_and_its_tokens_are_counted(start_gateway, demo_engines):
    gateway = await start_gateway(demo_engines(2))
    client, greedy, question = gateway.openai, {"extra_body": {"temperature": 0}}, FRANCE["messages"][0]["content"]
    response = await client.chat.completions.create(**FRANCE | {"model": load_recipe("demo").checkpoint}, **greedy)
    assert "Paris" in response.choices[0].message.content
    stream = await client.chat.completions.create(
        **FRANCE, **greedy, stream=True, stream_options={"include_usage": True}
    )
    assert "Paris" in "".join([choice.delta.content or "" async for chunk in stream for choice in chunk.choices])
    assert "Paris" in (await gateway.anthropic.messages.create(**FRANCE, **greedy)).content[0].text
    async with gateway.anthropic.messages.stream(**FRANCE, **greedy) as stream:
        assert "Paris" in await stream.get_final_text()
    asking = {"model": "demo", "input": question, "max_output_tokens": 12, **greedy}
    assert "Paris" in (await client.responses.create(**asking)).output_text
    *_, last = [event async for event in await client.responses.create(**asking, stream=True)]
    assert "Paris" in last.response.output_text
    assert await gateway.metric("tokens_total", kind="prompt") == 6 * response.usage.prompt_tokens
    assert await gateway.metric("tokens_total", kind="completion") == 6 * response.usage.completion_tokens

    stream = await client.completions.create(model="demo", prompt="One, two,", max_tokens=2, stream=True, **greedy)
    assert "three" in "".join([chunk.choices[0].text async for chunk in stream])
    counted = await gateway.anthropic.messages.count_tokens(model="demo", messages=FRANCE["messages"])
    assert counted.input_tokens == response.usage.prompt_tokens
    tokens = (await gateway.post({"prompt": "Bonjour"}, "/tokenize")).json["tokens"]
    assert (await gateway.post({"tokens": tokens}, "/detokenize")).json["prompt"] == "Bonjour"
    assert await gateway.metric("requests_total") == await gateway.metric("requests_total", status="200")
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        await client.chat.completions.create(**chat("word " * 3000, "demo"))


async def test_a_stored_response_is_reached_from_another_gateway(start_gateway, demo_engines):
    first, second = [await start_gateway(demo_engines(2), **settings) for settings in ({}, {"stored_responses": True})]
    short = {"model": "demo", "max_output_tokens": 4}
    for number in range(4):
        stored = await first.openai.responses.create(input=f"Remember the number {number}.", **short)
        assert (await second.openai.responses.retrieve(stored.id)).output_text == stored.output_text
        later = await second.openai.responses.create(input="Which was it?", previous_response_id=stored.id, **short)
        assert later.usage.input_tokens > stored.usage.total_tokens
    slow = await second.openai.responses.create(model="demo", input="Write a very long story.", background=True)
    assert (await first.openai.responses.cancel(slow.id)).status == "cancelled"


async def test_a_disconnect_aborts_generation(start_gateway, demo_engines):
    [engine] = demo_engines(1)
    gateway = await start_gateway([engine], states=["serving"])

    async def running_is(count):
        async with aiohttp.ClientSession() as session, session.get(f"{engine.url}/metrics") as response:
            return (
                float(re.search(r"^vllm:num_requests_running\S* (\S+)", await response.text(), re.MULTILINE)[1])
                == count
            )

    for stream in (False, True):
        endless = chat("Go on.", "demo", max_tokens=1900, ignore_eos=True, stream=stream)
        request = asyncio.create_task(gateway.post(endless))
        await until(lambda: running_is(1), 120, pause=0.2)
        request.cancel()
        await until(lambda: running_is(0), 30, pause=0.2)


async def run_chats(gateway, seed):
    """Run eight three-turn chats, half on each client, in shuffled order. Returns cached and total prompt tokens."""
    words, order = random.Random(seed), random.Random(0)
    chats, cached, total = [[] for _ in range(8)], 0, 0
    for _ in range(3):
        for number in order.sample(range(len(chats)), len(chats)):
            text = " ".join(words.choices(["red", "fox", "sea", "old", "map", "tin", "owl", "ash"], k=90))
            chats[number].append({"role": "user", "content": text})
            request = {"model": "demo", "messages": chats[number], "max_tokens": 2}
            if number % 2:
                usage = (await gateway.openai.chat.completions.create(**request)).usage
                cached, total = cached + usage.prompt_tokens_details.cached_tokens, total + usage.prompt_tokens
            else:
                usage = (await gateway.anthropic.messages.create(**request)).usage
                cached += usage.cache_read_input_tokens
                total += usage.input_tokens + usage.cache_read_input_tokens + (usage.cache_creation_input_tokens or 0)
            chats[number].append({"role": "assistant", "content": "Noted."})
    assert await gateway.metric("tokens_total", kind="cached") == cached
    return cached, total


async def test_prefix_routing_caches_more_than_round_robin(start_gateway, demo_engines):
    by_prefix = await run_chats(await start_gateway(demo_engines(2)), seed=1)
    in_turn = await run_chats(await start_gateway(demo_engines(2), routing="round-robin"), seed=2)
    print(f"\nCached and all prompt tokens: {by_prefix} by prefix, {in_turn} under round robin")
    assert by_prefix[0] > 1.25 * in_turn[0]


async def test_a_replica_that_drifts_is_quarantined_even_if_it_passes_known_answers(start_gateway, demo_engines):
    _, weak = engines = demo_engines(2)
    with weak.with_fault("weak_layer 15 0.5"):
        gateway = await start_gateway(engines, states=["serving", "quarantined"])
        healthy, drifted = await gateway.replicas("check")
        print(f"\nThe sound replica: {healthy}\nThe weakened one: {drifted}")
        assert (healthy["outcome"], drifted["outcome"]) == ("passed", "drifted")
        async with openai.AsyncOpenAI(base_url=f"{weak.url}/v1", api_key="none") as direct:
            assert "Paris" in (await direct.chat.completions.create(**FRANCE, temperature=0)).choices[0].message.content
    await gateway.wait_for_replicas("state", "serving", "serving", seconds=120)


async def test_killing_a_replica_loses_no_request_that_had_not_begun(start_gateway, demo_engines):
    _, victim = engines = demo_engines(2)
    gateway = await start_gateway(engines, routing="round-robin")
    endings, begun = Counter(), set()

    async def ask(number):
        request = chat(f"Tell me about the number {number}.", "demo", max_tokens=32)
        request["extra_body"] = {"min_tokens": 32}
        client = gateway.anthropic.messages if number % 3 == 0 else gateway.openai.chat.completions
        try:
            if number // 2 % 2:
                await client.create(**request)
            else:
                async for _ in await client.create(**request, stream=True):
                    begun.add(number)
            endings["whole"] += 1
        except (openai.APIError, anthropic.APIError) as error:
            endings["error event" if number in begun and "incomplete" in str(error) else f"lost: {error}"] += 1

    early = asyncio.gather(*map(ask, range(16)))
    await until(lambda: len(begun) == 8 or early.done(), 300)
    assert len(begun) == 8, endings
    victim.process.kill()
    await asyncio.gather(early, *map(ask, range(16, 24)))
    retries = await gateway.metric("retries_total")
    print(f"\nEndings: {dict(endings)}; retried on the other replica: {retries:g}")
    assert endings["whole"] + endings["error event"] == 24, endings
    assert retries > 0
    await gateway.wait_for_replicas("state", "serving", "down")
    await gateway.wait_for_replicas("load", 0, 0)


def corrupted_checkpoint(folder):
    """The demo's checkpoint with the rows of each down projection in reverse, as a wrong layout would leave it."""
    source = Path(
        snapshot_download(load_recipe("demo").checkpoint, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    )
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    with (folder / "model.safetensors").open("r+b") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
        for tensor in (tensor for name, tensor in header.items() if "down_proj" in name):
            (start, end), rows = tensor["data_offsets"], tensor["shape"][0]
            file.seek(data_start + start)
            reversed_rows = [file.read((end - start) // rows) for _ in range(rows)][::-1]
            file.seek(data_start + start)
            file.writelines(reversed_rows)
    return str(folder)


async def test_corrupted_weights_are_quarantined_and_a_wrong_template_is_named(
    start_gateway, demo_engines, start_demo, tmp_path
):
    # Its template also lacks the system message that the right one starts with.
    broken = start_demo("--checkpoint", corrupted_checkpoint(tmp_path / "corrupted"), flags=["--chat-template", CHATML])
    gateway = await start_gateway([*demo_engines(1), broken], states=["serving", "quarantined"], routing="round-robin")
    _, check = await gateway.replicas("check")
    print(f"\nThe corrupted replica: {check}")
    assert check["outcome"] in ("wrong", "degenerate")
    assert not check["said"].startswith("HTTP")
    for _ in range(4):
        assert (
            "Paris"
            in (await gateway.openai.chat.completions.create(**FRANCE, temperature=0)).choices[0].message.content
        )
    assert await gateway.metric("replica_state", replica=broken.url, state="quarantined") == 1
    result = check_template(
        EvalTarget(Server(address_of(broken.url), model="demo"), load_reference(load_recipe("demo").reference))
    )
    assert result.outcome == "fail"
    assert "one question, the server has 'user" in result.summary
    broken.process.kill()
