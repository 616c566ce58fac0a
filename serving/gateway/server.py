"""Runs the gateway."""

import json
from pathlib import Path
from typing import Any

import aiohttp
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from serving.catalog.documents import load_document
from serving.gateway.config import GatewayConfig


def run(config_path: Path, host: str, port: int) -> None:
    config = load_document(config_path, GatewayConfig)
    app = FastAPI()

    async def up(name: str) -> list[str]:
        found = []
        async with aiohttp.ClientSession() as session:
            for replica in config.models[name].replicas:
                try:
                    async with session.get(f"{replica}/health") as reply:
                        found += [str(replica)] * reply.ok
                except aiohttp.ClientError:
                    pass
        return found

    @app.get("/health")
    async def health() -> Any:
        return {"status": "ok"}

    @app.get("/v1/models")
    async def models() -> Any:
        return {"object": "list", "data": [{"id": name, "object": "model"} for name in config.models if await up(name)]}

    @app.get("/ready")
    async def ready() -> Response:
        return Response(status_code=200 if (await models())["data"] else 503)

    @app.post("/v1/chat/completions")
    @app.post("/v1/completions")
    async def relay(request: Request) -> Response:
        body = await request.body()
        owners = config.owners().get(json.loads(body).get("model"))
        if not owners:
            return JSONResponse({"error": {"message": "Unknown model."}}, 404)
        if not (replicas := await up(owners[0])):
            return JSONResponse({"error": {"message": "The model is loading."}}, 503, {"retry-after": "5"})
        session = aiohttp.ClientSession()
        reply = await session.post(
            replicas[0] + request.url.path, data=body, headers={"content-type": "application/json"}
        )

        async def chunks() -> Any:
            async with session:
                async for chunk in reply.content.iter_any():
                    yield chunk

        return StreamingResponse(chunks(), reply.status, media_type=reply.headers.get("content-type"))

    uvicorn.run(app, host=host, port=port)
