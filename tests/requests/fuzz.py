"""Fuzzes a running gateway or engine. No request may get an internal error, or crash the server.

python -m tests.requests.fuzz http://127.0.0.1:8000 demo --count 5000 --seed 1
"""

import argparse
import asyncio
import json
import os
import sys
import urllib.request
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

from tests.requests.generator import HELLO, ROUTES, generate_request, is_open_ended

# The client disconnects from a request that has no short token limit, which the engine must survive too.
DISCONNECT_SECONDS = 3
TIMEOUT_SECONDS = 300
INTERNAL_ERRORS = ("InternalServerError", "internal_error", "api_error", "server_error")


@dataclass
class Results:
    counts: Counter = field(default_factory=Counter)
    failures: list = field(default_factory=list)
    alive: bool = True

    def __str__(self):
        counts = [f"{route:22} {outcome:16} {count:5}" for (route, outcome), count in sorted(self.counts.items())]
        ending = "The engine still answers." if self.alive else "THE ENGINE NO LONGER ANSWERS."
        return "\n".join([*counts, f"{self.counts.total()} sent, {len(self.failures)} failed. {ending}"])


def read_schemas(source):
    """Return vLLM's OpenAPI document, from an engine's address, a file, or the log that `patchbay up` names."""
    if (path := Path(source)).suffix == ".json" and path.is_file():
        return json.loads(path.read_text())
    headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get("VLLM_API_KEY")) else {}
    if path.is_file():
        from testkit.terminal import engine_of

        source, headers = engine_of(path)
    request = urllib.request.Request(f"{source.removesuffix('/openapi.json')}/openapi.json", headers=headers)
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def stream_error(text):
    """Return the first error that an SSE stream reports, in any of the APIs' forms."""
    for line in text.split("\n"):
        if line.startswith("data: {"):
            event = json.loads(line.removeprefix("data: "))
            if error := event.get("error") or (event.get("response") or {}).get("error"):
                return error
            if event.get("type") in ("error", "response.failed"):
                return event
    return None


def classify_stream(text):
    """Return the outcome of a stream that began with a 200, and a description of its failure or None."""
    if error := stream_error(text):
        internal = any(error.get(key) in (*INTERNAL_ERRORS, 500, "500", "response.failed") for key in ("type", "code"))
        return ("200, then 500", json.dumps(error)) if internal else ("200, then 4xx", None)
    if not any(end in text for end in ("data: [DONE]", "message_stop", "response.completed", "response.incomplete")):
        return "200, cut off", text[-300:] or "no event"
    return "200", None


async def send(session, route, body):
    open_ended = is_open_ended(body)
    timeout = aiohttp.ClientTimeout(total=DISCONNECT_SECONDS if open_ended else TIMEOUT_SECONDS)
    try:
        async with session.post(route, json=body, timeout=timeout) as response:
            text = await response.text(errors="replace")
    except TimeoutError:
        return ("hung up", None) if open_ended else ("no answer", f"none in {TIMEOUT_SECONDS} s")
    except aiohttp.ClientError as error:
        return "broken", repr(error)
    if response.status == 200 and response.content_type == "text/event-stream":
        return classify_stream(text)
    return str(response.status), text if response.status >= 500 else None


async def run(url, model, schemas, numbers, seed, concurrency, key=None):
    results, waiting = Results(), iter(numbers)

    async def check_alive(session):
        outcome, _ = await send(session, ROUTES[0], {"model": model, "messages": HELLO, "max_tokens": 1})
        results.alive &= outcome == "200"

    async def work(session):
        while results.alive and (number := next(waiting, None)) is not None:
            route, body = generate_request(schemas, model, seed, number)
            outcome, failure = await send(session, route, body)
            results.counts[route, outcome] += 1
            if failure is not None:
                results.failures.append(f"#{number} {route} {outcome}: {failure[:500]!a}\n  {json.dumps(body)}")
                print(results.failures[-1], flush=True)
                await check_alive(session)

    headers = {"Authorization": f"Bearer {key}"} if key else {}
    # A new connection each time, so that one which the server is closing is never counted as a failure.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(url, headers=headers, connector=connector) as session:
        await check_alive(session)
        await asyncio.gather(*(work(session) for _ in range(concurrency)))
        await check_alive(session)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", help="a gateway's or engine's URL, without /v1; the key is read from OPENAI_API_KEY")
    parser.add_argument("model")
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--concurrency", type=int, default=48)
    parser.add_argument("--only", type=int, nargs="+", metavar="NUMBER", help="send only these requests of the seed")
    parser.add_argument(
        "--schemas",
        help="for a gateway: the log that `up` names, an engine's URL with VLLM_API_KEY, or its openapi.json",
    )
    options = parser.parse_args()
    try:
        schemas = read_schemas(options.schemas or options.url)
    except (OSError, ValueError) as error:
        parser.error(f"vLLM's schemas could not be read ({error}). A gateway has none: see --schemas.")
    numbers, key = options.only or range(options.count), os.environ.get("OPENAI_API_KEY")
    results = asyncio.run(run(options.url, options.model, schemas, numbers, options.seed, options.concurrency, key))
    print(results)
    return 0 if results.alive and not results.failures else 1


if __name__ == "__main__":
    sys.exit(main())
