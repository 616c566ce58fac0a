"""`helm test`: waits for each model, and evaluates it through the gateway. Arguments: URL SECONDS MODEL..."""

import json
import sys
import time
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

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
        sys.exit(f"{model}: this test needs a key for it that is stored plain, and has not expired.")
    return usable[0].key[0] if usable else None


def ask(url: str, config: GatewayConfig, model: str, deadline: float) -> str:
    answers = config.models[model].known_answers
    messages = [{"role": "user", "content": answers.prompts[0].ask if answers.prompts else "Say hello."}]
    body = {"model": model, "messages": messages, "max_tokens": answers.max_tokens, "temperature": 0, **answers.request}
    key = key_for(config, model)
    headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
    while True:
        try:
            with urlopen(Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers), timeout=300) as got:
                message = json.load(got)["choices"][0]["message"]
                return message.get("content") or message.get("reasoning") or sys.exit(f"{model}: the reply is empty.")
        except HTTPError as error:
            problem, passing = f"{error.code} {error.read().decode()}", error.code in (429, 503)
        except OSError as error:
            problem, passing = str(error), True
        if not passing or time.monotonic() > deadline:
            sys.exit(f"{model}: {problem}")
        print(f"{model}: waiting. {problem}")
        time.sleep(10)


def verdict_on(url: str, config: GatewayConfig, model: str) -> str:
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
    while True:
        try:
            urlopen(
                Request(f"{url}/usage", headers={"authorization": f"Bearer {key}"} if key else {}), None, 60
            ).close()
        except HTTPError as error:
            problem = f"{error.code} {error.read().decode()}"
        else:
            return
        if time.monotonic() > deadline:
            sys.exit(f"Usage and budgets are not being kept: {problem}")
        time.sleep(5)


def main(url: str, seconds: str, *models: str) -> None:
    config = load_document(Path("/config/_gateway.yaml"), GatewayConfig)
    deadline = time.monotonic() + float(seconds)
    for model in models:
        print(f"{model} answered {ask(url, config, model, deadline)!r}")
    if models:
        wait_for_store(url, config, min(deadline, time.monotonic() + 120))
    if faulty := [model for model in models if verdict_on(url, config, model) == "fail"]:
        sys.exit(f"The evaluation found a fault in {', '.join(faulty)}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
