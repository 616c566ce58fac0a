"""Replies in a JSON format, with and without their reasoning."""

from tests.upstream.in_engine.server import events

# The grammar allows no "!", so a reply without it shows that the answer was constrained.
SAYS = 'France, so Paris.</think>!{"city": "Paris"}'
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FORMATS = {"json_object": {}, "json_schema": {"json_schema": {"name": "answer", "schema": SCHEMA}}}


def _reply(server, kind, stream, shown):
    fields = {"response_format": {"type": kind, **FORMATS[kind]}, "stream": stream, "include_reasoning": shown}
    response = server.chat("What is the capital of France?", says=SAYS, **fields)
    bodies = events(response) if stream else [response.json()]
    parts = [choice["delta" if stream else "message"] for body in bodies for choice in body["choices"]]
    return {field: "".join(part.get(field) or "" for part in parts) for field in ("reasoning", "content")}


def _replies(server, kind):
    return {
        delivery: {"shown": _reply(server, kind, stream, True), "hidden": _reply(server, kind, stream, False)}
        for delivery, stream in {"whole": False, "streamed": True}.items()
    }


def observe(recipes):
    return {
        recipe: {kind: _replies(recipes.server(recipe), kind) for kind in FORMATS}
        for recipe in ("glm-5.3", "nemotron-3")
    }
