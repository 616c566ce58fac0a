"""vLLM's API server with no socket, in front of a scripted engine."""

import asyncio
import json

import httpx
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app

from tests.upstream.in_engine.engine import TASKS, ScriptedEngine


class Server:
    def __init__(self, arguments, config):
        self._run, self._model = asyncio.Runner().run, arguments.served_model_name[0]
        self.engine = ScriptedEngine(config)
        app = build_app(arguments, TASKS)
        self._run(init_app_state(self.engine, app.state, arguments, TASKS))
        self._client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1/v1")

    def post(self, path, output="Yes.", **fields):
        self.engine.output, self.engine.request = output, None
        return self._run(self._client.post(path, json={"model": self._model, **fields}))

    def chat(self, content, **fields):
        return require_success(
            self.post("/chat/completions", messages=[{"role": "user", "content": content}], **fields)
        )

    def prompt(self):
        """Return the last request's prompt, or None if that request did not reach the engine."""
        request = self.engine.request
        return request and self.engine.renderer.tokenizer.decode(request.prompt_token_ids)


def require_success(response):
    if response.is_error:
        raise RuntimeError(response.text)
    return response


def events(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
