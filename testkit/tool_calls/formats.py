"""How each family writes a turn. Gemma's and Llama's calls come from the recipes' templates."""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from jinja2.sandbox import ImmutableSandboxedEnvironment

TEMPLATES = Path(__file__).parents[2] / "configs" / "templates"

to_json = functools.partial(json.dumps, ensure_ascii=False)


@functools.cache
def _template(name):
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json  # as transformers has it
    return environment.from_string((TEMPLATES / name).read_text())


def _by_template(name, header, ending, calls):
    tool_calls = [{"id": "1", "function": {"name": tool, "arguments": arguments}} for tool, arguments in calls]
    messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "", "tool_calls": tool_calls}]
    turn = _template(name).render(messages=messages, bos_token="").partition(header)[2]
    return turn[: turn.rindex(ending) + len(ending)]


def _glm(calls):
    def argument(key, value):
        return f"<arg_key>{key}</arg_key><arg_value>{value if isinstance(value, str) else to_json(value)}</arg_value>"

    return "".join(
        f"<tool_call>{name}{''.join(map(argument, each, each.values()))}</tool_call>" for name, each in calls
    )


def _nemotron(calls):
    def argument(key, value):
        return f"<parameter={key}>\n{to_json(value) if isinstance(value, dict | list) else value}\n</parameter>\n"

    bodies = (f"<function={name}>\n{''.join(map(argument, each, each.values()))}</function>" for name, each in calls)
    return "".join(f"<tool_call>\n{body}\n</tool_call>\n" for body in bodies)


def _qwen36(calls):
    """As Nemotron, but with JSON's constants in place of Python's."""
    spelled = [(name, {k: v if isinstance(v, str) else to_json(v) for k, v in each.items()}) for name, each in calls]
    return _nemotron(spelled).removesuffix("\n")


def _hermes(calls):
    return "\n".join(f"<tool_call>\n{to_json({'name': name, 'arguments': each})}\n</tool_call>" for name, each in calls)


@dataclass(frozen=True)
class Format:
    tool_parser: str
    write_calls: Callable
    tags: tuple[str, ...]
    prompt: str  # how the prompt ends
    reasoning_parser: str | None = None
    reasoning: str = ""  # with {} for the text
    # In a string, this is a closing tag with text after it that would continue the call.
    ambiguous: re.Pattern | None = None
    quotes_strings: bool = True


_THINK = ("<think>", "</think>", "<tool_call>", "</tool_call>")
FORMATS = {
    "gemma-4": Format(
        "gemma4",
        functools.partial(_by_template, "gemma-4.jinja", "<|turn>model\n", "<tool_call|>"),
        ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|turn>", "<|tool_response>"),
        "<|turn>model\n",
        "gemma4",
        "<|channel>thought\n{}\n<channel|>",
        re.compile(r'<\|"\|>[\s\]}]*,'),
    ),
    "glm-5.3": Format(
        "glm47",
        _glm,
        (*_THINK, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<|assistant|>"),
        "<|assistant|><think>",
        "glm45",
        "{}</think>",
        re.compile(r"</arg_value>\s*<arg_key>.*</arg_key>\s*<arg_value>", re.DOTALL),
        quotes_strings=False,
    ),
    "llama-4": Format(
        "llama4_pythonic",
        functools.partial(_by_template, "llama-4.jinja", "assistant<|header_end|>\n\n", "]"),
        ("<|python_start|>", "<|python_end|>", "<|header_end|>"),
        "assistant<|header_end|>\n\n",
    ),
    "nemotron-3": Format(
        "qwen3_coder",
        _nemotron,
        (*_THINK, "<function=", "</function>", "<parameter=", "</parameter>", "<|im_start|>"),
        "<|im_start|>assistant\n<think>\n",
        "nemotron_v3",
        "{}\n</think>",
        re.compile(r"</parameter>\s*<parameter="),
        quotes_strings=False,
    ),
    "qwen3-omni": Format("hermes", _hermes, (*_THINK, "<|im_start|>"), "<|im_start|>assistant\n"),
}
FORMATS["qwen3.6"] = replace(
    FORMATS["nemotron-3"], write_calls=_qwen36, reasoning_parser="qwen3", reasoning="{}\n</think>\n\n"
)
