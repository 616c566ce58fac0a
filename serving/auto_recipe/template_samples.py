"""Renders a chat template on sample conversations, to see how it writes tool calls and reasoning.

A template is a program from the checkpoint's author, so it runs in Jinja's sandbox, in a process with limits.
"""

import contextlib
import json
import resource
import subprocess
import sys
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

NAME, DESCRIPTION, VALUE, RESULT = "sample_tool", "sample description", "sample value", "sample result"
_CPU_SECONDS, _MEMORY_BYTES, _MAX_CHARACTERS = 2, 2**30, 2**16

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": NAME, "description": DESCRIPTION, "parameters": _PARAMETERS}}]
_QUESTION = {"role": "user", "content": "sample question"}
_CALL_ID = "call00001"  # Mistral's templates accept only nine letters and digits.
_CALL = {"id": _CALL_ID, "type": "function", "function": {"name": NAME, "arguments": {"key": VALUE}}}
_TOOL_LOOP = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": RESULT, "tool_call_id": _CALL_ID},
]


@dataclass(frozen=True)
class Samples:
    """Each is empty if the template fails on it."""

    tool_loop: str = ""
    """A question, a call and its result."""
    prompt: str = ""
    """A question alone."""
    thinking_on: str = ""
    thinking_off: str = ""


def render_samples(template: str) -> Samples:
    command = [sys.executable, "-P", __file__]
    done = subprocess.run(command, input=json.dumps(template), capture_output=True, text=True, check=False)
    return Samples() if done.returncode else Samples(**json.loads(done.stdout))


class _GenerationTag(Extension):
    """Transformers' `{% generation %}`, which marks text for training and does not change it."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _reject(message: str) -> NoReturn:
    raise TemplateError(message)


def _compile(source: str) -> Template:
    """Give the template what Transformers gives it."""
    extensions: list[Any] = [_GenerationTag, "jinja2.ext.loopcontrols"]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(value, **options)
    names = {"raise_exception": _reject, "strftime_now": datetime.now().strftime, "bos_token": "", "eos_token": ""}
    return environment.from_string(source, names)


def _render(template: Template, messages: list[Any], **variables: Any) -> str:
    as_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    for form in (messages, as_parts):
        with contextlib.suppress(Exception):
            text = template.render({"tools": None, **variables}, messages=form, add_generation_prompt=True)
            if _QUESTION["content"] in text:
                return text[-_MAX_CHARACTERS:]
    return ""


def _main() -> None:
    for kind, limit in ((resource.RLIMIT_CPU, _CPU_SECONDS), (resource.RLIMIT_AS, _MEMORY_BYTES)):
        with contextlib.suppress(ValueError):  # The host's limit is lower already.
            resource.setrlimit(kind, (limit, limit))
    template = _compile(json.load(sys.stdin))
    on, off = (_render(template, [_QUESTION], enable_thinking=each, thinking=each) for each in (True, False))
    samples = Samples(_render(template, _TOOL_LOOP, tools=_TOOLS), _render(template, [_QUESTION]), on, off)
    print(json.dumps(asdict(samples)))


if __name__ == "__main__":
    _main()
