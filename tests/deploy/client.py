"""A client of a deployed gateway."""

import json

import openai

from tests.deploy.tools import run

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def curl(url, key=None, body=None):
    """Return a response's status and body. The status is 0 if there is no response."""
    options = ["--header", f"Authorization: Bearer {key}"] if key else []
    if body:
        options += ["--header", "Content-Type: application/json", "--data", json.dumps(body)]
    output = run("curl", "--silent", "--max-time", "600", "--write-out", "\n%{http_code}", *options, url, check=False)
    text, _, status = output.stdout.rpartition("\n")
    return int(status), text


def listed_models(url, key=None):
    status, text = curl(f"{url}/v1/models", key)
    return [model["id"] for model in json.loads(text)["data"]] if status == 200 else None


def answer(url, model, key=None):
    body = {"model": model, "messages": QUESTION, "temperature": 0, "max_tokens": 16}
    status, text = curl(f"{url}/v1/chat/completions", key, body)
    assert status == 200, text
    return json.loads(text)["choices"][0]["message"]["content"]


def stream(url, model, tokens):
    """Yield the chunks of a streamed response of exactly this many tokens."""
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield from client.chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": "Tell me a long story."}],
            max_tokens=tokens,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        )


def requests_counted(url, key=None):
    status, text = curl(f"{url}/usage", key)
    return json.loads(text)["total"]["requests"] if status == 200 else None
