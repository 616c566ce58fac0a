"""The parts of the metering plugin that need no vLLM."""

import asyncio
import random
import secrets
from types import SimpleNamespace

import aiohttp
import pytest
import uvicorn
from starlette.responses import PlainTextResponse

from serving.engine.ports import LOOPBACK, reserved_port
from serving.plugins.metering import records
from serving.plugins.metering.access import AccessMiddleware
from serving.plugins.metering.meter import Meter, TokenLimitError
from serving.plugins.metering.middleware import MeteringMiddleware
from serving.plugins.metering.peers import ApiServerPeers

KEY = {"authorization": "Bearer secret"}
FOREIGN = {"origin": "https://other.example"}


def finish(reservation, prompt, output):
    prefill = SimpleNamespace(num_prompt_tokens=prompt, num_cached_tokens=0)
    reservation.observe(SimpleNamespace(new_token_ids=[0] * output, prefill_stats=prefill, finish_reason=1), True)


@pytest.mark.parametrize("seed", range(5))
def test_no_order_of_requests_exceeds_the_limit(seed):
    draw = random.Random(seed)
    for _ in range(200):
        meter, running = Meter(draw.randrange(400), draw.choice([None, 1, 3, 99])), []
        for _ in range(draw.randrange(4)):
            meter.expect(draw.randrange(1, 30))
        for _ in range(12):
            prompt, wanted, resumable = draw.randrange(1, 30), draw.choice([0, 1, 9, 999]), draw.random() < 0.3
            n = 1 if resumable else draw.randint(1, 4)
            try:
                reservation, granted = meter.reserve("same id", prompt, wanted, n, resumable=resumable)
            except TokenLimitError:
                continue
            assert min(wanted, 1) <= granted <= wanted
            running += [(reservation, prompt, draw.choice([granted, granted // 2])) for _ in range(n)]
            draw.shuffle(running)
            while running and draw.random() < 0.6:
                finish(*running.pop())
        for sequence in running:
            finish(*sequence)
        assert meter.prompt_tokens + meter.output_tokens <= meter.limit


def test_a_finished_request_frees_what_it_did_not_use():
    meter = Meter(100)
    finish(meter.reserve("first", 10, 999)[0], 10, 5)
    assert meter.reserve("second", 20, 999)[1] == 65


async def test_finished_records_are_bounded_and_expire(monkeypatch):
    monkeypatch.setattr(records, "MAX_FINISHED", 2)
    kept = records.UsageRecords()
    for name in "abcde":
        kept.start(name, Meter())
    for name in "abc":
        kept.finish(name)
    assert [name for name in "abcde" if await kept.find(name, 0)] == list("bcde")
    monkeypatch.setattr(records, "MAX_AGE_SECONDS", 0)
    kept.finish("d")
    assert [name for name in "abcde" if await kept.find(name, 0)] == list("de")


async def test_any_api_server_finds_an_id_or_reports_an_unreachable_peer(monkeypatch):
    monkeypatch.setattr(records, "MAX_UNKNOWN_WAIT_SECONDS", 0.01)
    held, parent = [records.UsageRecords() for _ in range(3)], secrets.randbits(60)
    servers = [ApiServerPeers(own, 3, parent) for own in held]
    for server in servers:
        await server.listen()
    held[2].start("id", meter := Meter())
    meter.output_tokens = 7
    asyncio.get_running_loop().call_later(0.05, held[2].finish, "id")
    assert await servers[0].find("id", 60) == records.usage_of(meter) | {"output_tokens": 7, "final": True}
    assert await servers[0].find("other", 60) is None
    servers[2].server.close()
    with pytest.raises(ConnectionRefusedError):
        await servers[0].find("id", 60)
    for server in servers:
        server.server.close()


@pytest.fixture
async def serve():
    """Serves the middleware around an app that answers with the request id that it was given."""

    async def app(scope, receive, send):
        if scope["type"] == "websocket":
            await send({"type": "websocket.accept"})
            await send({"type": "websocket.close"})
        else:
            await PlainTextResponse(dict(scope["headers"]).get(b"x-request-id", b""))(scope, receive, send)

    with reserved_port() as port:
        access = AccessMiddleware(MeteringMiddleware(app), [], ["https://allowed.example"])
        server = uvicorn.Server(uvicorn.Config(access, LOOPBACK, port, lifespan="off", log_config=None))
        serving = asyncio.create_task(server.serve())
        while not server.started and not serving.done():
            await asyncio.sleep(0.01)
        async with aiohttp.ClientSession(f"http://{LOOPBACK}:{port}") as session:

            def start(*keys):
                access.__init__(access.app, keys, ["https://allowed.example"])
                return session

            yield start
        server.should_exit = True
        await serving


async def status(session, method, path, headers=None):
    async with session.request(method, path, headers=headers) as response:
        assert response.headers["x-patchbay-engine"] == "1"
        return response.status


async def handshake(session, headers):
    try:
        async with session.ws_connect("/any", headers=headers):
            return 101
    except aiohttp.WSServerHandshakeError as error:
        return error.status


async def test_only_health_and_metrics_need_no_key(serve):
    session = serve("secret")
    for path in ("/health", "/ping", "/metrics"):
        assert [await status(session, method, path) for method in ("GET", "POST", "OPTIONS")] == [200, 401, 401]
    for path in ("/tokenize", "/invocations", "/docs", "/health/x", "/patchbay/usage/a"):
        for headers in (None, {"authorization": "Bearer sécret"}, {"authorization": "secret"}):
            assert await status(session, "GET", path, headers) == 401
    assert await status(session, "POST", "/tokenize", KEY) == 200
    preflight = {"access-control-request-method": "POST"}
    assert await status(session, "OPTIONS", "/v1/x", preflight | {"origin": "https://allowed.example"}) == 200
    assert await status(session, "OPTIONS", "/v1/x", preflight | FOREIGN) == 401
    assert [await handshake(session, headers) for headers in (None, KEY)] == [403, 101]


async def test_a_keyless_engine_rejects_cross_origin_requests(serve):
    session = serve()
    own = {"origin": "http://engine:8000", "host": "engine:8000"}
    origins = [None, own, {"origin": "https://allowed.example"}, FOREIGN, {"origin": "null"}]
    assert [await status(session, "POST", "/tokenize", origin) for origin in origins] == [200, 200, 200, 403, 403]
    assert [await handshake(session, headers) for headers in (None, FOREIGN)] == [101, 403]


async def test_bad_headers_and_usage_queries_get_400(serve):
    session, metered = serve(), {"x-patchbay-usage-id": "a"}
    for limit in ("-1", "1e3", "9" * 5000):
        assert await status(session, "POST", "/x", metered | {"x-patchbay-token-limit": limit}) == 400
    assert await status(session, "POST", "/x", {"x-patchbay-token-limit": "5"}) == 400
    assert [await status(session, "POST", "/x", metered) for _ in range(2)] == [200, 400]
    questions = {"a?wait=nan": 400, "a?wait=x": 400, "a/b": 400, "a?wait=inf": 200, "b": 404}
    assert {asked: await status(session, "GET", f"/patchbay/usage/{asked}") for asked in questions} == questions


async def test_a_request_id_that_keys_shared_state_is_made_unique(serve):
    async def seen(path):
        async with serve().post(path, headers={"x-request-id": "mine", "x-patchbay-cache-scope": "a"}) as response:
            return await response.text()

    assert await seen("/v1/chat/completions") == "mine"
    for path in ("/v1/audio/transcriptions", "/v1/audio/translations", "/score", "/v2/rerank"):
        assert await seen(path) != await seen(path)
