"""lm-eval's command line, with a model that forwards prompts to Patchbay. It runs in lm-eval's interpreter.

The model sends its prompts on an inherited socket as one JSON list, and reads back a list of answers.
"""

import json
from multiprocessing.connection import Connection
from typing import Any

from lm_eval.__main__ import cli_evaluate
from lm_eval.api.registry import register_model
from lm_eval.models.openai_completions import LocalChatCompletion
from lm_eval.models.utils import normalize_gen_kwargs


@register_model("patchbay")
class PatchbayModel(LocalChatCompletion):
    def __init__(self, descriptor: int, **settings: Any) -> None:
        super().__init__(**settings)
        self._patchbay = Connection(descriptor)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        self._patchbay.send_bytes(json.dumps([self._task_prompt(request) for request in requests]).encode())
        return json.loads(self._patchbay.recv_bytes())

    def _task_prompt(self, request: Any) -> dict[str, Any]:
        prompt, settings = request.args
        fields = normalize_gen_kwargs(settings, default_max_gen_toks=0)
        fields.pop("do_sample", None)
        return {
            "task": request.task_name,
            "messages": self.create_message([prompt]),
            "stops": [stop for stop in fields.pop("until") if stop],
            "max_tokens": fields.pop("max_gen_toks") or None,
            "fields": {"seed": self._seed, **fields},
        }


if __name__ == "__main__":
    cli_evaluate()
