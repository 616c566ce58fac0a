"""A fake engine that records its requests and fails on demand, and the handlers that script it."""

import asyncio
import json
from dataclasses import dataclass

from aiohttp import WSMsgType, web

_STEPS_TO_ACCEPT = 4
DONE = b"data: [DONE]\n\n"
USAGE = {"prompt_tokens": 11, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 5}}


def event(text, **more):
    chunk = {"id": "c", "choices": [{"index": 0, "delta": {"content": text}}], **more}
    return f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n".encode()


def completion(text, **more):
    message = {"role": "assistant", "content": text, **more}
    return web.json_response({"choices": [{"index": 0, "message": message}], "usage": USAGE})


async def begin_stream(request, content_type="text/event-stream"):
    response = web.StreamResponse(headers={"content-type": content_type})
    await response.prepare(request)
    return response


def streams(*pieces, then="end", content_type="text/event-stream"):
    """A handler that sends these pieces separately, then does `end`, `die` or `hang`. An asyncio.Event is awaited."""

    async def handler(request):
        response = await begin_stream(request, content_type)
        for piece in pieces:
            await (piece.wait() if isinstance(piece, asyncio.Event) else response.write(piece))
            await asyncio.sleep(0.02)
        return response if then == "end" else await {"die": disconnects, "hang": hangs}[then](request)

    return handler


def responds(status, body, **headers):
    async def handler(_):
        return web.Response(status=status, body=body, content_type="application/json", headers=headers)

    return handler


def reports_usage(prompt, output, cached=0, *, final=True):
    counts = {"prompt_tokens": prompt, "output_tokens": output, "cached_tokens": cached, "final": final}
    return responds(200, json.dumps(counts).encode())


def says(text, **more):
    async def handler(_):
        return completion(text, **more)

    return handler


def waits_for(release):
    async def handler(_):
        await release.wait()
        return completion("at last")

    return handler


async def disconnects(request):
    request.transport.abort()
    return web.Response()


async def hangs(_):
    await asyncio.Event().wait()


@dataclass
class Received:
    target: str
    headers: dict
    body: bytes


class FakeEngine:
    """`handler` and `session` serve clients, `probe` the gateway's own prompts, and `pages` its GETs by path."""

    def __init__(self, port, host="127.0.0.1"):
        self.host, self.port = host, port
        self.url = f"http://{host}:{self.port}"
        self.handler = says("Hello")
        self.session = self._echo
        self.probe = says("Paris")
        self.pages = {"/health": responds(200, b"")}
        self.received = []
        self.probes = []
        self.active = 0
        self.recording = True
        self._runner = None

    def meter(self, counts):
        """Act as an engine with Patchbay's metering middleware. `counts` is the handler for /patchbay/usage."""
        self.pages["/health"] = responds(200, b"", **{"x-patchbay-engine": "1"})
        self.pages["/patchbay/usage"] = counts

    async def start(self):
        server = web.Server(self._handle, handler_cancellation=True, access_log=None, request_factory=_request)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, self.host, self.port, backlog=4096).start()
        return self

    async def kill(self):
        if runner := self._runner:
            self._runner = None
            # asyncio leaks a connection that it has accepted, but not yet set up, when its server closes.
            for listener in (listener for site in runner.sites for listener in site._server.sockets):
                asyncio.get_running_loop().remove_reader(listener.fileno())
            for _ in range(_STEPS_TO_ACCEPT):
                for connection in runner.server.connections:
                    if connection.transport:
                        connection.transport.abort()
                await asyncio.sleep(0)
            await runner.cleanup()

    async def _handle(self, request):
        body = await request.read()
        if "x-request-id" not in request.headers:
            if request.method == "GET":
                page = "/patchbay/usage" if request.path.startswith("/patchbay/usage/") else request.path
                return await self.pages.get(page, responds(404, b"{}"))(request)
            self.probes.append(json.loads(body))
            return await self.probe(request)
        if self.recording:
            headers = {name.lower(): value for name, value in request.headers.items()}
            self.received.append(Received(request.raw_path, headers, body))
        self.active += 1
        try:
            return await (self.session if "upgrade" in request.headers else self.handler)(request)
        except ConnectionResetError:
            return web.Response()
        finally:
            self.active -= 1

    async def _echo(self, request):
        session = web.WebSocketResponse()
        await session.prepare(request)
        async for message in session:
            if message.data == "close":
                await session.close(code=4001, message=b"as asked")
            else:
                await (session.send_str if message.type == WSMsgType.TEXT else session.send_bytes)(message.data)
        return session


def _request(*arguments):
    return web.BaseRequest(*arguments, asyncio.get_running_loop(), client_max_size=2**27)
