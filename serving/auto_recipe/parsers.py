"""Chooses a checkpoint's tool parser and reasoning parser.

The chat template decides where vLLM uses it, because a fine-tune keeps its architecture and may change its syntax.
A wrong reasoning parser can take a whole answer for reasoning, so any doubt means no parser.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from serving.auto_recipe.chat_files import ChatFiles
from serving.auto_recipe.template_samples import DESCRIPTION, NAME, RESULT, VALUE, Samples, render_samples


@dataclass(frozen=True)
class Parsers:
    tool: str | None = None
    reasoning: str | None = None
    template: str | None = None
    """A shipped template that replaces the checkpoint's."""
    notes: tuple[str, ...] = ()
    """Why a parser was not chosen."""

    @property
    def options(self) -> dict[str, Any]:
        options = {"tool-call-parser": self.tool, "reasoning-parser": self.reasoning, "chat-template": self.template}
        return {name: value for name, value in {"enable-auto-tool-choice": bool(self.tool), **options}.items() if value}


class Syntax(NamedTuple):
    parser: str
    call: str
    """A pattern for the sample call, as a template writes it."""
    reasoning: str | None = None
    """The family's reasoning parser, which assumes reasoning unless a request turns it off."""
    token: str | None = None
    """A token without which the parser fails to start."""


_JSON_CALL = rf'\{{\s*"name":\s*"{NAME}",\s*"arguments"'
# The first match wins.
SYNTAXES = (
    Syntax("granite4", rf"<\|end_of_role\|>\s*<tool_call>\s*{_JSON_CALL}"),
    Syntax("hermes", rf"<tool_call>\s*{_JSON_CALL}", "qwen3"),
    Syntax("qwen3_coder", rf"<tool_call>\s*<function={NAME}>\s*<parameter=", "qwen3"),
    Syntax("glm45", rf"<tool_call>{NAME}\n<arg_key>", "glm45"),
    Syntax("glm47", rf"<tool_call>{NAME}<arg_key>", "glm45"),
    Syntax("gemma4", rf"<\|tool_call>call:{NAME}\{{"),
    Syntax("llama3_json", rf'<\|end_header_id\|>\s*(<\|python_tag\|>)?\{{"name":\s*"{NAME}",\s*"parameters"'),
    Syntax("llama4_pythonic", rf'<\|header_end\|>\s*(<\|python_\w+\|>\s*)*(\[?{NAME}\(|\{{"name":\s*"{NAME}")'),
    Syntax("mistral", rf"\[TOOL_CALLS\]\s*(\[{_JSON_CALL}|{NAME}\[(ARGS|CALL_ID)\])", token="[TOOL_CALLS]"),
    Syntax("granite", rf"<\|tool_call\|>\s*\[\s*{_JSON_CALL}"),
    Syntax("deepseek_v3", rf"function<.tool▁sep.>{NAME}\n```json"),
    Syntax("deepseek_v31", rf"<.tool▁call▁begin.>{NAME}<.tool▁sep.>"),
    Syntax("kimi_k2", r"<\|tool_call_begin\|>[\w.:]+<\|tool_call_argument_begin\|>", "kimi_k2"),
    Syntax("minimax_m2", rf'<minimax:tool_call>\s*<invoke name="{NAME}">', "minimax_m2"),
)
# For templates that leave past calls out, and only tell the model how to call.
INSTRUCTIONS = (
    Syntax("granite", r"<\|tool_call\|> followed by a JSON list"),
    Syntax("hermes", r'<tool_call>\s*\{"name": <[\w-]+>, "arguments"'),
)
# vLLM writes these models' prompts with its own code, and ignores their templates. The keys are what it looks for:
# a model type or a class.
BY_ARCHITECTURE = {
    "gpt_oss": Parsers("openai", "openai_gptoss"),
    "DeepseekV32ForCausalLM": Parsers("deepseek_v32", "deepseek_v3"),
    "DeepseekV4ForCausalLM": Parsers("deepseek_v4", "deepseek_v4"),
    "DeepseekV4ForConditionalGeneration": Parsers("deepseek_v4", "deepseek_v4"),
    "DeepseekV41ForCausalLM": Parsers("deepseek_v41", "deepseek_v41"),
}
ALWAYS_REASONS, REASONS_ON_REQUEST = "deepseek_r1", "deepseek_v3"
# These take only the text between their own tags for reasoning.
BY_REASONING_TAG = {"[THINK]": "mistral", "<|channel>": "gemma4"}


def choose_parsers(config: Mapping[str, Any], files: ChatFiles, family: Parsers) -> Parsers:
    """`family` has the settings of the shipped recipe for this model type, and is empty if there is none."""
    for architecture, parsers in BY_ARCHITECTURE.items():
        if config.get("model_type") == architecture or config.get("architectures") == [architecture]:
            return parsers
    if files.uses_mistral_common:
        return Parsers("mistral", _tagged_reasoning_parser(files))
    samples = render_samples(files.template) if files.template else Samples()
    if not samples.prompt:
        problem = "its chat template could not be rendered" if files.template else "it has no chat template"
        return family if family.tool else Parsers(notes=(_no_tool_parser(problem),))
    syntax = _call_syntax(samples.tool_loop, files)
    if family.template and (VALUE not in samples.tool_loop or (syntax and syntax.parser == family.tool)):
        return family
    if syntax and family.reasoning and not family.template:
        syntax = syntax._replace(reasoning=family.reasoning)
    parsers = Parsers(reasoning=_tagged_reasoning_parser(files) or _think_parser(samples, syntax, files))
    if not parsers.reasoning and "</think>" in files.template:
        note = "Its chat template does not settle the reasoning parser, so any reasoning stays in the answer."
        parsers = replace(parsers, notes=(note,))
    if DESCRIPTION not in samples.tool_loop or RESULT not in samples.tool_loop:
        problem = "its chat template does not show the model tools and their results"
    elif syntax is None:
        problem = "its chat template writes calls in an unknown syntax"
    else:
        return replace(parsers, tool=syntax.parser)
    return replace(parsers, notes=(_no_tool_parser(problem), *parsers.notes))


def _no_tool_parser(problem: str) -> str:
    return (
        f"It has no tool parser, because {problem}. For tool calls, add `-- --chat-template FILE`, or "
        "`-- --enable-auto-tool-choice --tool-call-parser NAME`."
    )


def _call_syntax(tool_loop: str, files: ChatFiles) -> Syntax | None:
    matches = (each for each in (SYNTAXES if VALUE in tool_loop else INSTRUCTIONS) if re.search(each.call, tool_loop))
    return next((each for each in matches if not (each.token and files.lacks(each.token))), None)


def _tagged_reasoning_parser(files: ChatFiles) -> str | None:
    return next((name for tag, name in BY_REASONING_TAG.items() if tag in files.template + files.system_prompt), None)


def _think_parser(samples: Samples, syntax: Syntax | None, files: ChatFiles) -> str | None:
    """Choose from how the prompt ends: by default, with thinking on, and with thinking off."""
    if files.lacks("</think>"):
        return None
    own = syntax.reasoning if syntax else None
    match tuple(map(_think_block, (samples.prompt, samples.thinking_on, samples.thinking_off))):
        case ("open", "open", "open"):
            # `qwen3` would obey a request's enable_thinking=false, which this template ignores.
            return own if own and own != "qwen3" else ALWAYS_REASONS
        case ("open", "open", "closed") | (None, None, "closed"):
            return own
        case ("closed", "open", "closed"):
            return REASONS_ON_REQUEST
    return None


def _think_block(prompt: str) -> Literal["open", "closed"] | None:
    ending = prompt.rstrip()
    return "open" if ending.endswith("<think>") else "closed" if ending.endswith("</think>") else None
