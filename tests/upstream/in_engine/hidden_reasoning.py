"""Responses in a JSON format, with and without their reasoning."""

from tests.upstream.in_engine.server import events

# The grammar allows no "!", so a response without it shows that the answer was constrained.
OUTPUT = 'France, so Paris.</think>!{"city": "Paris"}'
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FORMATS = {"json_object": {}, "json_schema": {"json_schema": {"name": "answer", "schema": SCHEMA}}}


def _message(server, kind, stream, shown):
    fields = {"response_format": {"type": kind, **FORMATS[kind]}, "stream": stream, "include_reasoning": shown}
    response = server.chat("What is the capital of France?", output=OUTPUT, **fields)
    bodies = events(response) if stream else [response.json()]
    parts = [choice["delta" if stream else "message"] for body in bodies for choice in body["choices"]]
    return {field: "".join(part.get(field) or "" for part in parts) for field in ("reasoning", "content")}


def _messages(server, kind):
    return {
        mode: {"shown": _message(server, kind, stream, True), "hidden": _message(server, kind, stream, False)}
        for mode, stream in {"non-streaming": False, "streaming": True}.items()
    }


def observe(recipes):
    return {
        recipe: {kind: _messages(recipes.server(recipe), kind) for kind in FORMATS}
        for recipe in ("glm-5.3", "nemotron-3")
    }
