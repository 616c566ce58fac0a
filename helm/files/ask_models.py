"""`helm test`: waits for each model and asks it a question through the gateway. Arguments: URL SECONDS MODEL..."""

import json
import sys
import time
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from serving.catalog.documents import load_document
from serving.gateway.config.keys import load_keys
from serving.gateway.config.schema import GatewayConfig


def ask(url: str, config: GatewayConfig, model: str, deadline: float) -> str:
    answers = config.models[model].known_answers
    messages = [{"role": "user", "content": answers.prompts[0].ask if answers.prompts else "Say hello."}]
    body = {"model": model, "messages": messages, "max_tokens": answers.max_tokens, "temperature": 0, **answers.request}
    keys = [key.key[0] for key in load_keys(config, {}).values() if key.models is None or model in key.models]
    headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {keys[0]}"} if keys else {})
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


def main(url: str, seconds: str, *models: str) -> None:
    config = load_document(Path("/config/_gateway.yaml"), GatewayConfig)
    deadline = time.monotonic() + float(seconds)
    for model in models:
        print(f"{model} answered {ask(url, config, model, deadline)!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
