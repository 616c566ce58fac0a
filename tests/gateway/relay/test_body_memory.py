"""A body at the size limit takes at most four times its size in the gateway's process, whatever its shape."""

import asyncio
import re
import resource
from pathlib import Path

import psutil
import pytest
from aiohttp import web

from tests.gateway import body_shapes as shapes
from tests.gateway.harness import CHAT, model

LIMIT = 64 * 2**20
CPU_SECONDS = 20
FORM = {"content-type": "multipart/form-data; boundary=b"}
SHAPES = {
    **{name: (build, CHAT, {200}) for name, build in shapes.ACCEPTED.items()},
    **{name: (build, CHAT, {400}) for name, build in shapes.REJECTED.items()},
    **{name: (build, CHAT, {200, 400}) for name, build in shapes.READ_BY_THE_RELAY.items()},
    **{name: (build, "/v1/completions", {200, 400}) for name, build in shapes.PROMPTS.items()},
    **{name: (build, "/v1/audio/transcriptions", {200, 400, 404}) for name, build in shapes.FORMS.items()},
}


class LimitedGateway:
    """A gateway under resource limits, so that it is killed if it far exceeds what the test allows."""

    def __init__(self, gateway):
        self.gateway, self._pid = gateway, gateway.process.pid
        self._resident = self._bytes("VmRSS")
        resource.prlimit(self._pid, resource.RLIMIT_DATA, (self._bytes("VmData") + 8 * LIMIT,) * 2)

    def _bytes(self, figure):
        return 1024 * int(re.search(rf"{figure}:\s*(\d+)", Path(f"/proc/{self._pid}/status").read_text())[1])

    def allow_one_body(self):
        used = sum(psutil.Process(self._pid).cpu_times()[:2])
        resource.prlimit(self._pid, resource.RLIMIT_CPU, (int(used) + CPU_SECONDS, resource.RLIM_INFINITY))

    @property
    def peak_growth(self):
        return self._bytes("VmHWM") - self._resident


@pytest.fixture
async def limited(serve, engine, second_engine):
    """With an alias, a key and two replicas, so that a body is edited and hashed for routing."""
    for each in (engine, second_engine):
        each.recording = False
        each.pages["/v1/models"] = listing
    return LimitedGateway(await serve(model(engine, second_engine, aliases=["default"]), keys={"a": "a"}, key="a"))


async def listing(_):
    return web.json_response({"data": [{"id": "m"}]})


async def send_all(limited, names):
    for name in names:
        build, path, statuses = SHAPES[name]
        limited.allow_one_body()
        response = await limited.gateway.post(build(LIMIT), path, headers=FORM if name in shapes.FORMS else None)
        assert response.status in statuses, (name, response.body[:300])
        assert limited.peak_growth <= 4 * LIMIT, name


async def test_a_long_name_and_a_long_text(limited):
    await send_all(limited, ["long name", "text with one escaped emoji"])


@pytest.mark.slow
async def test_every_shape(limited):
    await send_all(limited, SHAPES)
    print(f"The peak was {limited.peak_growth / LIMIT:.1f} times the limit")


@pytest.mark.slow
async def test_a_body_that_comes_in_tiny_chunks(limited):
    body = shapes.ACCEPTED["ascii text"](LIMIT)
    head = b"POST %b HTTP/1.1\r\nhost: x\r\nx-api-key: a\r\ntransfer-encoding: chunked\r\n\r\n" % CHAT.encode()
    limited.allow_one_body()
    async with limited.gateway.raw(head) as (reader, writer):
        for block in range(0, LIMIT, 2**20):
            writer.write(b"".join(b"40\r\n%b\r\n" % body[at : at + 64] for at in range(block, block + 2**20, 64)))
            await writer.drain()
        writer.write(b"0\r\n\r\n")
        assert b" 200 " in await asyncio.wait_for(reader.readline(), 120)
    assert limited.peak_growth <= 4 * LIMIT
