"""A stream is the same whether its reads are parsed or take the passthrough."""

import asyncio
import itertools
import json
from types import SimpleNamespace
from unittest.mock import Mock

from hypothesis import given
from hypothesis import strategies as st

from serving.gateway.wire.sse import EventStream
from serving.gateway.wire.sse_passthrough import SsePassthrough
from serving.gateway.wire.upstream_connection import UpstreamConnection
from tests.gateway.fake_engine import DONE, USAGE, event, streams
from tests.gateway.harness import chat, hypothesis_settings, model, until

HEAD = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
TOKENS = [event(text) for text in "abcd"]


def framed(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


async def stream_reads(turns):
    """Returns the bytes that the client gets, the events counted, and the reads that bypassed the parser."""
    pool = SimpleNamespace(loop=asyncio.get_running_loop(), reads=0, busy=set(), pending_reads=[])
    connection, events, got = UpstreamConnection(pool), EventStream(), []
    transport = Mock(is_closing=lambda: False, write=lambda read: got.append(read.partition(b"\r\n")[2][:-2]))
    connection.connection_made(Mock(is_closing=lambda: False))
    pool.loop.call_soon(connection.data_received, HEAD)
    await connection.exchange(b"", b"", 60)
    parsed = []

    def sink(data):
        parsed.append(data)
        got.append(events.feed(data))
        return True

    streaming = asyncio.create_task(connection.stream_to(sink, SsePassthrough(events, transport)))
    for reads in [*turns, [framed(b"")]]:
        await asyncio.sleep(0)
        for read in reads:
            connection.data_received(read)
    await streaming
    return b"".join(got), events.count, len(got) - len(parsed)


async def test_token_events_bypass_the_parser_and_keep_their_order():
    first, second, third, fourth = map(framed, TOKENS)
    turns = [[first], [second, framed(b": ping\n\n"), third], [fourth, framed(DONE)]]
    assert await stream_reads(turns) == (b"".join([*TOKENS[:2], b": ping\n\n", *TOKENS[2:], DONE]), 5, 3)


async def test_what_looks_like_a_chunk_inside_another_is_body():
    for before in (TOKENS[1], TOKENS[1] + b"\r\n"):
        inner = framed(TOKENS[2])
        whole = framed(before + inner + DONE)
        start = whole.index(inner)
        turns = [[framed(TOKENS[0])], [whole[:start]], [inner], [whole[start + len(inner) :]]]
        assert (await stream_reads(turns))[0] == TOKENS[0] + before + inner + DONE


@hypothesis_settings
@given(st.lists(st.text("ab\n", max_size=20), min_size=1, max_size=8), st.data())
def test_however_a_stream_is_framed_and_read_it_arrives_whole(texts, data):
    def cut(pieces):
        whole, ends = b"".join(pieces), list(itertools.accumulate(map(len, pieces)))
        joined = data.draw(st.sets(st.sampled_from(ends), max_size=2))
        extra = data.draw(st.sets(st.integers(0, len(whole)), max_size=2))
        return [whole[a:b] for a, b in itertools.pairwise(sorted(set(ends) - joined | extra | {0, len(whole)}))]

    events = [event(text) for text in texts]
    reads = cut([framed(chunk) for chunk in cut(events)])
    assert asyncio.run(stream_reads([[read] for read in reads]))[:2] == (b"".join(events), len(events))


async def test_a_long_stream_hides_its_usage_and_keeps_finish_chunks_in_order(gateway, engine):
    finish = b'data: {"id":"c","choices":[{"index":1,"delta":{},"finish_reason":"stop"}]}\n\n'
    last = b'data: {"id":"c","choices":[],"usage":%b}\n\n' % json.dumps(USAGE).encode()
    engine.handler = streams(*TOKENS, finish, *TOKENS, last, DONE)
    assert (await gateway.post(chat(stream=True))).body == b"".join([*TOKENS, finish, *TOKENS, DONE])
    await until(lambda: gateway.metric("requests_total"))
    assert await gateway.used() == [1, 11, 5, 7, 0, 0]


async def test_the_stall_timeout_restarts_at_each_token(serve, engine):
    gateway = await serve(model(engine), timeouts={"stream-stall": 1})
    engine.handler = streams(*TOKENS * 15, then="hang")
    response = await gateway.post(chat(stream=True))
    assert response.body.startswith(b"".join(TOKENS * 15))
    assert response.last_event["error"]["code"] == "engine_timeout"
    await until(lambda: gateway.metric("requests_total"))
    assert (await gateway.used())[3] == 60
