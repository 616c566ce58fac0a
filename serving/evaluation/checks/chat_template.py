"""Compares the token ids of texts and rendered conversations with the reference's."""

from collections.abc import Sequence

from serving.catalog.references import Reference
from serving.errors import CouldNotTellError
from serving.evaluation.checks import CheckResult, EvalTarget
from serving.evaluation.responses import PromptTokensResponse
from serving.evaluation.server import HttpStatusError, Server

_SHOWN_TOKENS, _SHOWN_CHARACTERS = 8, 200
_PREFIX_CHARACTERS = 40


def require_same_vocabulary(server: Server, reference: Reference) -> None:
    """Raise CouldNotTellError if the tokenizers differ, since every check would then fail misleadingly."""
    first = reference.texts[0]
    try:
        text = server.detokenize(first.ids)
    except HttpStatusError as error:
        if error.status != 400:
            raise
        text = ""
    if first.text[:_PREFIX_CHARACTERS] not in text:
        raise CouldNotTellError(
            f"The reference is for {reference.checkpoint!r}, and {server.model!r} has another tokenizer. "
            "Make a reference of the checkpoint that is served, or check the server's --tokenizer."
        )


def check_template(target: EvalTarget) -> CheckResult:
    server, reference = target.server, target.require_reference()
    for number, passage in enumerate(reference.texts, start=1):
        if (actual := tuple(server.tokenize(passage.text)[: len(passage.ids)])) != passage.ids:
            return _mismatch(server, f"text {number}", actual, passage.ids)
    # The recipe's fields for the guard may disable reasoning, and the reference was rendered without them.
    plain = {"max_tokens": 1, "return_token_ids": True, "chat_template_kwargs": None, "reasoning_effort": None}
    for each in reference.conversations:
        tools = {"tools": each.tools, "tool_choice": "none"} if each.tools else {}
        actual = tuple(server.chat(each.messages, PromptTokensResponse, **plain, **tools)["prompt_token_ids"])
        if actual not in each.renderings:
            return _mismatch(server, f"the conversation with {each.name}", actual, each.renderings[0])
    return CheckResult(
        "pass",
        f"{len(reference.texts)} texts and {len(reference.conversations)} conversations have the expected tokens.",
    )


def _mismatch(server: Server, what: str, actual: Sequence[int], expected: Sequence[int]) -> CheckResult:
    pairs = enumerate(zip(actual, expected, strict=False))
    at = next((index for index, (one, other) in pairs if one != other), min(len(actual), len(expected)))
    has, needs = (server.detokenize(ids[at : at + _SHOWN_TOKENS])[:_SHOWN_CHARACTERS] for ids in (actual, expected))
    return CheckResult("fail", f"From token {at} of {what}, the server has {has!r} and the reference {needs!r}.")
