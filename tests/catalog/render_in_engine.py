"""Run by an engine's interpreter: renders each line of input, a template's path and a chat, as vLLM does."""

import json
import sys
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

if __name__ == "__main__":
    for line in sys.stdin:
        path, messages, settings = json.loads(line)
        prompts, _ = render_jinja_template([messages], chat_template=Path(path).read_text("utf-8"), **settings)
        print(json.dumps(prompts[0]), flush=True)
