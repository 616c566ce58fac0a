"""Requests to a running stack, without retries."""

import time
import urllib.request

import openai
from prometheus_client.parser import text_string_to_metric_families

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def _client(url, key="none"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=900)


def answer(url, model, stream=False, key="none"):
    with _client(url, key) as client:
        response = client.chat.completions.create(
            model=model, messages=QUESTION, max_tokens=12, temperature=0, stream=stream
        )
        if stream:
            return "".join(chunk.choices[0].delta.content or "" for chunk in response if chunk.choices)
        return response.choices[0].message.content


def first_token_seconds(url, model):
    with _client(url) as client:
        start = time.perf_counter()
        chunks = client.completions.create(model=model, prompt="The", max_tokens=4, stream=True)
        return next(iter([time.perf_counter() - start for _ in chunks]))


def metric(url, name, **labels):
    with urllib.request.urlopen(f"{url}/metrics") as response:
        samples = [
            each for family in text_string_to_metric_families(response.read().decode()) for each in family.samples
        ]
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())
