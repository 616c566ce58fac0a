"""Run by an engine's interpreter: renders chats as vLLM does, and reads tool calls back with vLLM's parsers."""

import json
import sys
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template
from vllm.parser.gemma4 import _parse_gemma4_args
from vllm.renderers.hf import _detect_content_format
from vllm.tool_parsers.llama4_pythonic_tool_parser import Llama4PythonicToolParser


def render(template, chat):
    messages = chat.pop("messages")
    prompts, _ = render_jinja_template([messages], chat_template=template, bos_token="<bos>", **chat)
    return prompts[0]


def arguments_read_back(name, prompt):
    if name == "gemma-4.jinja":
        return _parse_gemma4_args(prompt.partition("call:weather{")[2].partition("}<tool_call|>")[0])
    reply = prompt.partition("assistant<|header_end|>\n\n")[2].partition("<|eot|>")[0]
    (call,) = Llama4PythonicToolParser(None).extract_tool_calls(reply, None).tool_calls
    return json.loads(call.function.arguments)


if __name__ == "__main__":
    chats, results = sys.stdin.read(), {}
    for path in map(Path, sys.argv[1:]):
        template = path.read_text()
        result = results[path.name] = {name: render(template, chat) for name, chat in json.loads(chats).items()}
        result["content format"] = _detect_content_format(template, default="string")
        result["arguments read back"] = arguments_read_back(path.name, result["tools"])
    print(json.dumps(results))
