"""Which replica a request goes to."""

import json
import math
from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serving.gateway.api.affinity import PREFIX_BYTES, Affinity, affinity_of
from serving.gateway.api.json_body import JsonBody
from serving.gateway.fleet.routing import FOLLOW_UP_BOUND, LoadBalancer
from tests.gateway.harness import chat, hypothesis_settings, model


@dataclass
class FakeReplica:
    url: str
    load: int = 0


def fake_replicas(count):
    return [FakeReplica(f"http://10.0.0.{number}:8000") for number in range(count)]


def affinity(**body):
    return affinity_of(JsonBody(bytearray(json.dumps(body), "utf-8")).fields, b"")


def turns(*texts, system=None):
    opening = [{"role": "system", "content": system}] if system else []
    return opening + [{"content": text, "role": ("user", "assistant")[n % 2]} for n, text in enumerate(texts)]


hashes = st.integers(0, 2**32 - 1)
affinities = st.builds(Affinity, hashes, hashes, st.booleans())
texts = st.builds(lambda text, times: text * times, st.text(min_size=1, max_size=20), st.sampled_from([1, 50, 500]))


@hypothesis_settings
@given(st.none() | texts, texts, st.lists(texts, min_size=2, max_size=6), st.sampled_from(["messages", "input"]))
def test_every_turn_of_a_conversation_hashes_alike(system, first, later, field):
    opening = affinity(**{field: turns(first, system=system)})
    assert affinity(**{field: turns(first, *later, system=system)}) == Affinity(
        opening.prefix, opening.conversation, True
    )
    assert not opening.follow_up


@pytest.mark.parametrize(
    "request_with",
    [
        lambda shared, own: {"messages": turns(own, system=shared)},
        lambda shared, own: {"messages": turns(shared + own)},
        lambda shared, own: {"system": [{"type": "text", "text": shared}], "messages": turns(own)},
        lambda shared, own: {"instructions": shared, "input": own},
        lambda shared, own: {"tools": [{"description": shared}], "messages": turns(own)},
        lambda shared, own: {"prompt": shared + own},
    ],
)
def test_only_a_long_shared_prefix_brings_requests_together(request_with):
    first, second = (affinity(**request_with("x" * PREFIX_BYTES, own)) for own in "ab")
    assert (first.prefix == second.prefix, first.conversation == second.conversation) == (True, False)
    assert affinity(**request_with("Be brief.", "a")).prefix != affinity(**request_with("Be brief.", "b")).prefix


def test_a_moving_cache_marker_does_not_move_a_conversation():
    marked = [{"type": "text", "text": 'Say "hi"', "cache_control": {"type": "ephemeral"}}]
    assert affinity(messages=turns(marked)) == affinity(messages=turns('Say "hi"'))


@pytest.mark.parametrize("rules", ["Be brief.", "rules " * 2000])
def test_the_billing_block_that_vllm_strips_does_not_move_a_conversation(rules):
    plain = affinity(system=rules, messages=turns("Hi"))
    for changing in ("1", "a9f3c" * 9):
        header = f"x-anthropic-billing-header: cc_version=2.1; cch={changing};"
        blocks = [{"type": "text", "text": text} for text in (header, rules)]
        assert affinity(system=blocks, messages=turns("Hi")) == plain
        assert affinity(messages=turns("Hi", system=blocks)) == plain
        assert affinity(system=rules, messages=turns("Hi", system=header)) == plain
        assert affinity(system=blocks[:1], messages=turns("Hi")) == affinity(messages=turns("Hi"))


@hypothesis_settings
@given(affinities, st.integers(2, 9).flatmap(lambda count: st.permutations(fake_replicas(count))))
def test_routers_agree_and_a_lost_replica_moves_only_its_own_share(request, replicas):
    chosen = LoadBalancer().by_prefix(replicas, request)
    assert LoadBalancer().by_prefix(sorted(replicas, key=lambda replica: replica.url), request) is chosen
    for lost in replicas:
        if lost is not chosen:
            assert LoadBalancer().by_prefix([replica for replica in replicas if replica is not lost], request) is chosen


@hypothesis_settings
@given(
    st.integers(1, 9), st.lists(st.builds(Affinity, st.integers(0, 2), st.integers(0, 30), st.booleans()), min_size=30)
)
def test_no_replica_passes_the_bound(count, requests):
    balancer, replicas, (floor, factor) = LoadBalancer(), fake_replicas(count), FOLLOW_UP_BOUND
    for total, request in enumerate(requests, 1):
        balancer.by_prefix(replicas, request).load += 1
        assert max(replica.load for replica in replicas) <= max(floor, math.ceil(factor * total / count))


def test_different_prompts_spread_evenly():
    replicas = fake_replicas(4)
    shares = Counter(LoadBalancer().by_prefix(replicas, affinity(prompt=f"Question {n}")).url for n in range(4000))
    assert all(900 < shares[replica.url] < 1100 for replica in replicas)


def test_a_popular_system_prompt_spreads_and_its_conversations_stay_sticky():
    balancer, replicas, system = LoadBalancer(), fake_replicas(4), "rules " * 2000
    placed = []
    for number in range(200):
        placed.append(balancer.by_prefix(replicas, affinity(messages=turns(f"{number}", system=system))))
        placed[-1].load += 1
    assert all(30 <= replica.load <= 63 for replica in replicas)
    for number, replica in enumerate(placed):
        replica.load -= 1
        assert balancer.by_prefix(replicas, affinity(messages=turns(f"{number}", "a", "b", system=system))) is replica
        replica.load += 1


async def test_two_gateway_processes_keep_each_conversation_on_one_replica(serve, engine, second_engine):
    gateways = [await serve(model(engine, second_engine)), await serve(model(second_engine, engine))]
    for number in range(30):
        for turn, gateway in enumerate(gateways):
            await gateway.post({"model": "m", "messages": turns(f"Topic {number}", *["a", "b"] * turn)})
    first, second = (
        {json.loads(got.body)["messages"][0]["content"] for got in e.received} for e in (engine, second_engine)
    )
    assert (bool(first and second), first & second) == (True, set())


async def test_round_robin_and_routes_without_a_prefix_cache_alternate(serve, engine, second_engine):
    gateway = await serve(
        models={"m": model(engine, second_engine, routing="round-robin"), "e": model(engine, second_engine)}
    )
    for _ in range(4):
        await gateway.post(chat())
        await gateway.post({"model": "e", "input": "Hi"}, "/v1/embeddings")
    assert (len(engine.received), len(second_engine.received)) == (4, 4)
