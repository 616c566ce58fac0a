"""Fake replicas that cost almost nothing: `python fake_replicas.py PORT...`.

Only the last 2 KB of a request are read. A stream has `max_tokens` chunks. Usage is reported as Patchbay's engines
report it: in a header of a buffered response, and at /patchbay/usage/ID for a stream.
"""

import asyncio
import json
import re
import sys

import httptools
import uvloop

CHUNK_SECONDS = 0.02
ENVELOPE = {"id": "chatcmpl-8f2d0c1b7a9e4d56", "created": 1790000000, "model": "bench"}
USAGE = {
    "prompt_tokens": 250,
    "total_tokens": 310,
    "completion_tokens": 60,
    "prompt_tokens_details": {"cached_tokens": 32},
}
# The text must not repeat, or the gateway would suspect the replica and stop inspecting its responses.
ANSWER = (
    "The capital of France is Paris, which lies on the Seine and has been the seat of government for long. "
    "About two million people live in the city itself, and several times as many in the region around it. "
    "Visitors come for its museums, its churches and its food, most of them in the spring or in the summer."
)


def framed(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def event(delta: dict[str, str] | None, finish_reason: str | None, **more: object) -> bytes:
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
    chunk = {**ENVELOPE, "object": "chat.completion.chunk", "choices": [] if delta is None else [choice], **more}
    return framed(b"data: %b\n\n" % json.dumps(chunk, separators=(",", ":")).encode())


def json_response(document: object, headers: bytes = b"") -> bytes:
    body = json.dumps(document, separators=(",", ":")).encode()
    return HEAD + b"content-type: application/json\r\n%bcontent-length: %d\r\n\r\n%b" % (headers, len(body), body)


HEAD = b"HTTP/1.1 200 OK\r\nx-patchbay-engine: 1\r\n"
CHOICE = {"index": 0, "message": {"role": "assistant", "content": ANSWER}, "finish_reason": "stop"}
COMPLETION = json_response(
    {**ENVELOPE, "object": "chat.completion", "choices": [CHOICE], "usage": USAGE}, b"x-patchbay-usage: 250,60,32\r\n"
)
COUNTS = json_response({"prompt_tokens": 250, "output_tokens": 60, "cached_tokens": 32, "final": True})
MODELS = json_response({"object": "list", "data": [{"id": "bench", "object": "model", "max_model_len": 1_048_576}]})
STREAM_HEAD = HEAD + b"content-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
WORDS = [event({"content": f" {word}"}, None) for word in ANSWER.split()]
STOP, USAGE_EVENT = event({}, "stop"), event(None, None, usage=USAGE)
DONE = framed(b"data: [DONE]\n\n") + framed(b"")


class Replica(asyncio.Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self.parser = httptools.HttpRequestParser(self)
        self.url = self.tail = b""

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_body(self, body: bytes) -> None:
        self.tail = (self.tail + body[-2048:])[-2048:]

    def on_message_complete(self) -> None:
        url, tail, self.url, self.tail = self.url, self.tail, b"", b""
        if url.startswith(b"/patchbay/usage/"):
            self.transport.write(COUNTS)
        elif url == b"/v1/models":
            self.transport.write(MODELS)
        elif re.search(rb'"stream": ?true', tail):
            self.transport.write(STREAM_HEAD)
            chunks = int(re.findall(rb'"max_(?:completion_)?tokens": ?(\d+)', tail)[0])
            self.stream(chunks, STOP + (USAGE_EVENT if b"include_usage" in tail else b"") + DONE)
        else:
            self.transport.write(COMPLETION)

    def stream(self, left: int, end: bytes) -> None:
        if self.transport.is_closing():
            return
        self.transport.write(WORDS[left % len(WORDS)] if left else end)
        if left:
            asyncio.get_running_loop().call_later(CHUNK_SECONDS, self.stream, left - 1, end)


async def main() -> None:
    for port in sys.argv[1:]:
        await asyncio.get_running_loop().create_server(Replica, "127.0.0.1", int(port), backlog=1024)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main())
