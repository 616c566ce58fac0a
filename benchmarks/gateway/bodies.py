"""Chat requests like those of real clients: code, several languages, tools, tool calls and base64 images."""

import base64
import json
import random
from typing import Any

from benchmarks.gateway.processes import MODEL

SENTENCES = [
    "The expert layer routes each token to eight of its weights, then adds their outputs. ",
    'Please explain why the test "loads a sharded checkpoint" fails on the second run.\n',
    "Keep the answer short, and say which file you would change first. ",
    'def load(path):\n\treturn re.split(r"\\s+", open(path, encoding="utf-8").read())\n',
    '{"status": "ok", "files": ["src/main.py", "C:\\\\work\\\\notes.txt"], "seconds": 0.42}\n',
    "Die Größe der Warteschlange wächst, sobald ein Knoten ausfällt. ",
    "请把这段日志总结成三句话。",
    "That works now 🎉 ",
]
MESSAGE_BYTES = 2000
Json = dict[str, Any]


def _text(rng: random.Random, size: int) -> str:
    """Sentences that take about this many bytes in JSON."""
    return "".join(rng.choices(SENTENCES, k=max(1, size // 76)))


def _tool(rng: random.Random, number: int) -> Json:
    properties = {name: {"type": "string", "description": _text(rng, 80)} for name in ("path", "pattern", "text")}
    parameters = {"type": "object", "properties": properties, "required": ["path"]}
    function = {"name": f"tool_{number}", "description": _text(rng, 300), "parameters": parameters}
    return {"type": "function", "function": function}


def _tool_turn(rng: random.Random, number: int) -> list[Json]:
    function = {"name": "tool_0", "arguments": json.dumps({"path": "src/main.py", "text": _text(rng, 200)})}
    call = {"id": f"call_{number}", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": _text(rng, 300), "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": _text(rng, MESSAGE_BYTES)},
    ]


def _image_message(rng: random.Random, size: int) -> Json:
    url = "data:image/png;base64," + base64.b64encode(rng.randbytes(size * 3 // 4)).decode()
    parts = [{"type": "text", "text": _text(rng, 150)}, {"type": "image_url", "image_url": {"url": url}}]
    return {"role": "user", "content": parts}


def chat(size: int, seed: int, **more: object) -> bytes:
    """A conversation of about this many bytes. Each seed has another opening.

    From 10 KB it has tools. From 1 MB, images are three quarters of it, starting in the first message.
    Even seeds escape what is not ASCII, as Python's `json` does; odd ones send UTF-8, as JavaScript does.
    """
    rng = random.Random(seed)
    opening = min(size // 2 - 40, MESSAGE_BYTES)
    messages = [{"role": role, "content": _text(rng, opening)} for role in ("system", "user")]
    request: Json = {"model": MODEL, "messages": messages, "temperature": 0.7}

    def encoded(value: object) -> bytes:
        return json.dumps(value, ensure_ascii=seed % 2 == 0).encode()

    if size >= 1_000_000:
        messages[1:] = [_image_message(rng, size // 4) for _ in range(3)]
    if size >= 10_000:
        request["tools"] = [_tool(rng, number) for number in range(12)]
        missing = size - len(encoded(request))
        while missing > MESSAGE_BYTES // 2:
            messages += (turn := _tool_turn(rng, len(messages)))
            missing -= len(encoded(turn))
    return encoded(request | more)
