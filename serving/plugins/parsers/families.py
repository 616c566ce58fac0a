"""The markup of each model family, by the name of its tool parser in vLLM."""

from dataclasses import dataclass, replace

from serving.plugins.parsers.formats.base import CallReader
from serving.plugins.parsers.formats.escaped import HermesReader, LlamaReader
from serving.plugins.parsers.formats.gemma import GemmaReader
from serving.plugins.parsers.formats.xml import GlmReader, NemotronReader


@dataclass(frozen=True)
class Thinking:
    parser_names: tuple[str, ...]  # vLLM's reasoning parsers for this markup
    tags: tuple[str, str]  # the tokens on either side of the reasoning
    openers: tuple[str, ...]  # the first tag, with what the template writes after it
    closers: tuple[str, ...]
    opened_by_model: bool = False  # anywhere in its reply. Otherwise the prompt opens it


@dataclass(frozen=True)
class Family:
    reader: type[CallReader]
    stop_tokens: tuple[str, ...]  # not content when they end the output
    thinking: Thinking | None = None
    wrapper: tuple[str, str] | None = None  # optional tags around a turn's calls, or around the text before them

    def without_thinking(self) -> "Family":
        return replace(self, thinking=None)


_THINK = ("<think>", "</think>")

GEMMA = Family(
    GemmaReader,
    stop_tokens=("<|tool_response>", "<turn|>", "<eos>"),
    thinking=Thinking(
        ("gemma4",),
        tags=("<|channel>", "<channel|>"),
        openers=("<|channel>thought\n", "<|channel>thought"),
        closers=("\n<channel|>", "<channel|>"),
        opened_by_model=True,
    ),
)
GLM = Family(
    GlmReader,
    stop_tokens=("<|observation|>", "<|user|>", "<|endoftext|>"),
    thinking=Thinking(("glm45", "glm47"), _THINK, openers=("<think>",), closers=("</think>",)),
)
HERMES = Family(HermesReader, stop_tokens=("<|im_end|>",))
LLAMA = Family(LlamaReader, stop_tokens=("<|eom|>", "<|eot|>"), wrapper=("<|python_start|>", "<|python_end|>"))
NEMOTRON = Family(
    NemotronReader,
    stop_tokens=("<|im_end|>",),
    thinking=Thinking(("nemotron_v3",), _THINK, openers=("<think>\n", "<think>"), closers=("\n</think>", "</think>")),
)
QWEN = replace(
    NEMOTRON,
    thinking=Thinking(
        ("qwen3",),
        _THINK,
        openers=("<think>\n", "<think>"),
        closers=("\n</think>\n\n", "\n</think>", "</think>\n\n", "</think>"),
    ),
)

FAMILIES = {"gemma4": GEMMA, "glm47": GLM, "hermes": HERMES, "llama4_pythonic": LLAMA, "qwen3_coder": NEMOTRON}


def find_family(tool_parser: str | None, reasoning_parser: str | None) -> Family | None:
    """Return the family with this pair of vLLM's parsers. Qwen3.6 has Nemotron's calls, and its own reasoning."""
    family = FAMILIES.get(tool_parser or "")
    if not family or not reasoning_parser:
        return family
    candidates = (NEMOTRON, QWEN) if family is NEMOTRON else (family,)
    return next((each for each in candidates if each.thinking and reasoning_parser in each.thinking.parser_names), None)
