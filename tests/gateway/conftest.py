import contextlib
import itertools

import pytest

from serving.engine.ports import reserved_port
from tests.gateway.browser import chromium, page  # noqa: F401 - fixtures
from tests.gateway.fake_engine import FakeEngine
from tests.gateway.harness import RunningGateway, model
from tests.gateway.real_valkey import RunningValkey


@pytest.fixture
async def cleanup():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def new_port(cleanup):
    return lambda: cleanup.enter_context(reserved_port())


@pytest.fixture
def new_engine(cleanup, new_port):
    async def start(port=None, **options):
        engine = await FakeEngine(port or new_port(), **options).start()
        cleanup.push_async_callback(engine.kill)
        return engine

    return start


@pytest.fixture
async def engine(new_engine):
    return await new_engine()


@pytest.fixture
async def second_engine(new_engine):
    return await new_engine()


@pytest.fixture
async def valkey(cleanup, new_port, tmp_path):
    server = RunningValkey(tmp_path / "valkey", new_port())
    cleanup.callback(server.kill)
    return await server.start()


@pytest.fixture
def serve(cleanup, new_port, tmp_path):
    """Start a gateway: `await serve(model(engine))` for one model named m, or `serve(models={...})`."""
    numbers = itertools.count()

    async def start(only=None, *, models=None, key=None, environment=None, **settings):
        gateway = RunningGateway(tmp_path / f"gateway-{next(numbers)}", new_port(), key)
        gateway.write_config(models or {"m": only}, **settings)
        cleanup.push_async_callback(gateway.stop)
        return await gateway.start(environment)

    return start


@pytest.fixture
async def gateway(serve, engine):
    return await serve(model(engine))
