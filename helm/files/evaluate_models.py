"""`helm test`: waits for each model, and evaluates it through the gateway. Arguments: URL SECONDS MODEL..."""

import sys
import time
from pathlib import Path

import httpx2

from serving.catalog.documents import load_document
from serving.errors import CouldNotTellError
from serving.evaluation.checks import EvalTarget
from serving.evaluation.render import result_lines, verdict_lines
from serving.evaluation.runner import evaluate
from serving.evaluation.server import Server, address_of
from serving.gateway.config.keys import load_keys
from serving.gateway.config.schema import GatewayConfig


def key_for(config: GatewayConfig, model: str) -> str | None:
    keys = load_keys(config, {}).values()
    usable = [key for key in keys if key.key and not key.expired and (key.models is None or model in key.models)]
    if keys and not usable:
        sys.exit(f"{model}: this test needs a key for it that is stored unhashed, and has not expired.")
    return usable[0].key[0] if usable else None


def auth_headers(key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


def wait_for_answer(url: str, config: GatewayConfig, model: str, deadline: float) -> str:
    answers = config.models[model].known_answers
    messages = [{"role": "user", "content": answers.prompts[0].ask if answers.prompts else "Say hello."}]
    body = {"model": model, "messages": messages, "max_tokens": answers.max_tokens, "temperature": 0, **answers.request}
    headers = auth_headers(key_for(config, model))
    while True:
        try:
            response = httpx2.post(f"{url}/v1/chat/completions", json=body, headers=headers, timeout=300)
        except httpx2.TransportError as error:
            problem, retryable = str(error), True
        else:
            if response.is_success:
                message = response.json()["choices"][0]["message"]
                return message.get("content") or message.get("reasoning") or sys.exit(f"{model}: the answer is empty.")
            problem, retryable = f"{response.status_code} {response.text}", response.status_code in (429, 503)
        if not retryable or time.monotonic() > deadline:
            sys.exit(f"{model}: {problem}")
        print(f"{model}: waiting. {problem}")
        time.sleep(10)


def evaluate_model(url: str, config: GatewayConfig, model: str) -> str:
    settings = config.models[model]
    server = Server(address_of(url), key_for(config, model), model, settings.known_answers.request)
    try:
        print(f"Evaluating {model}.")
        evaluation = evaluate(
            EvalTarget(server, settings.reference), lambda *part: print(*result_lines(*part), sep="\n")
        )
    except CouldNotTellError as error:
        print(f"Verdict: could not tell. {error}")
        return "unknown"
    print(*verdict_lines(evaluation), sep="\n")
    return evaluation.verdict


def wait_for_store(url: str, config: GatewayConfig, deadline: float) -> None:
    key = next((key.key[0] for key in load_keys(config, {}).values() if key.key and not key.expired), None)
    while not (response := httpx2.get(f"{url}/usage", headers=auth_headers(key), timeout=60)).is_success:
        if time.monotonic() > deadline:
            sys.exit(f"Usage and budgets are not being kept: {response.status_code} {response.text}")
        time.sleep(5)


def main(url: str, seconds: str, *models: str) -> None:
    config = load_document(Path("/config/_gateway.yaml"), GatewayConfig)
    deadline = time.monotonic() + float(seconds)
    for model in models:
        print(f"{model} answered {wait_for_answer(url, config, model, deadline)!r}")
    if models:
        wait_for_store(url, config, min(deadline, time.monotonic() + 120))
    if failed := [model for model in models if evaluate_model(url, config, model) == "fail"]:
        sys.exit(f"The evaluation failed for {', '.join(failed)}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
