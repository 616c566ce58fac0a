"""Reads the chat template and the tokens that vLLM will use for a checkpoint."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from serving.preflight.checkpoints.reader import Checkpoint

_MAX_FILE_BYTES = 2**27


@dataclass(frozen=True)
class ChatFiles:
    template: str = ""
    added_tokens: frozenset[str] = frozenset()
    uses_mistral_common: bool = False
    """Whether Mistral's own library writes the prompts, in a version that has tools. It ignores the template."""
    system_prompt: str = ""

    def lacks(self, token: str) -> bool:
        return bool(self.added_tokens) and token not in self.added_tokens


@dataclass
class _Token:
    content: str


@dataclass
class _NamedTemplate:
    name: str
    template: str


@dataclass
class _TokenizerFile:
    chat_template: str | list[_NamedTemplate] | None = None
    added_tokens: list[_Token] = field(default_factory=list)
    added_tokens_decoder: dict[str, _Token] = field(default_factory=dict)

    @property
    def template_for_tools(self) -> str | None:
        if isinstance(self.chat_template, list):
            named = {each.name: each.template for each in self.chat_template}
            return named.get("tool_use") or named.get("default")
        return self.chat_template


def read_chat_files(checkpoint: Checkpoint, template_flag: str | None) -> ChatFiles:
    """`template_flag` is the value of --chat-template: a file, or the template itself."""
    folder = checkpoint.folder
    config, tokenizer, processor = (
        _read_tokenizer_file(folder / name)
        for name in ("tokenizer_config.json", "tokenizer.json", "chat_template.json")
    )
    templates = (
        template_flag and (_read(Path(template_flag)) or template_flag),
        _read(folder / "additional_chat_templates" / "tool_use.jinja"),
        _read(folder / "chat_template.jinja"),
        config.template_for_tools,
        processor.template_for_tools,
    )
    has_tool_tokens = any(folder.glob("tekken.json")) or any(folder.glob("tokenizer.model.v[2-9]*"))
    return ChatFiles(
        next(filter(None, templates), ""),
        frozenset(token.content for token in (*tokenizer.added_tokens, *config.added_tokens_decoder.values())),
        has_tool_tokens and any(shard.startswith("consolidated") for shard in checkpoint.shards),
        _read(folder / "SYSTEM_PROMPT.txt"),
    )


def _read(file: Path) -> str:
    with suppress(OSError, ValueError):
        if file.is_file() and file.stat().st_size <= _MAX_FILE_BYTES:
            return file.read_text(encoding="utf-8")
    return ""


def _read_tokenizer_file(file: Path) -> _TokenizerFile:
    """A damaged file counts as empty here. The check or the engine reports it."""
    try:
        return msgspec.json.decode(_read(file), type=_TokenizerFile)
    except (msgspec.DecodeError, RecursionError):
        return _TokenizerFile()
