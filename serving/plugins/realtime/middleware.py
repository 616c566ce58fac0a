"""Serves /v1/realtime for a model that speaks, and leaves it to vLLM for any other."""

import asyncio
import contextlib
from collections.abc import Callable

from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect

from serving.plugins.apis.features import EngineFeatures
from serving.plugins.metering.access import route_path
from serving.plugins.realtime.chat_stream import ChatStream
from serving.plugins.realtime.input_audio import Scorer
from serving.plugins.realtime.session import Session


def _silero_scorer() -> Scorer:
    from serving.plugins.realtime.silero import SileroScorer  # Only the omni engine has its packages.

    return SileroScorer()


class RealtimeMiddleware:
    def __init__(
        self, app: ASGIApp, features: Callable[[], EngineFeatures], new_scorer: Callable[[], Scorer] = _silero_scorer
    ) -> None:
        self.app = app
        self._features, self._new_scorer = features, new_scorer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_session = scope["type"] == "websocket" and route_path(scope) == "/v1/realtime"
        if not is_session or (voices := self._features().voices) is None:
            await self.app(scope, receive, send)
            return
        socket, outbox = WebSocket(scope, receive, send), asyncio.Queue[str]()
        scorer = await asyncio.to_thread(self._new_scorer)
        await socket.accept("realtime" if "realtime" in scope.get("subprotocols", ()) else None)
        model = socket.query_params.get("model", "")
        session = Session(outbox.put_nowait, ChatStream(self.app, scope), scorer, model, voices)
        tasks = [asyncio.create_task(_read(socket, session, outbox)), asyncio.create_task(_write(socket, outbox))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await session.cancel()


async def _read(socket: WebSocket, session: Session, outbox: asyncio.Queue[str]) -> None:
    while (message := await socket.receive())["type"] == "websocket.receive":
        await session.handle(message.get("text") or message.get("bytes") or "")
        await outbox.join()  # A client that does not read cannot ask for more.


async def _write(socket: WebSocket, outbox: asyncio.Queue[str]) -> None:
    with contextlib.suppress(WebSocketDisconnect):
        while True:
            await socket.send_text(await outbox.get())
            outbox.task_done()
