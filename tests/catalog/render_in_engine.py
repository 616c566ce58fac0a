"""Run by an engine's interpreter: renders each line of input, a template's path and a chat, as vLLM does."""

import json
import sys
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

if __name__ == "__main__":
    for line in sys.stdin:
        path, messages, settings = json.loads(line)
        template = Path(path).read_text("utf-8")
        try:
            (prompt,), _ = render_jinja_template([messages], chat_template=template, **settings)
        except Exception as error:  # noqa: BLE001 - it fails one test, and the others still need this process
            prompt = repr(error)
        print(json.dumps(prompt), flush=True)
