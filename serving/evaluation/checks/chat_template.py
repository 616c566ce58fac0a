"""Holds the token ids of texts and rendered conversations to the reference's."""

from collections.abc import Sequence

from serving.catalog.references import Reference
from serving.errors import CouldNotTellError
from serving.evaluation.checks import CheckResult, EvalTarget
from serving.evaluation.responses import RenderedChat
from serving.evaluation.server import HttpStatusError, Server

_SHOWN_TOKENS, _SHOWN_CHARACTERS = 8, 200
_OPENING_CHARACTERS = 40


def require_same_vocabulary(server: Server, reference: Reference) -> None:
    """With another, every part would fail for no fault of the weights."""
    first = reference.texts[0]
    try:
        said = server.detokenize(first.ids)
    except HttpStatusError as error:
        if error.status != 400:
            raise
        said = ""
    if first.text[:_OPENING_CHARACTERS] not in said:
        raise CouldNotTellError(
            f"The reference is for {reference.checkpoint!r}, and {server.model!r} has another tokenizer. "
            "Make a reference of the checkpoint that is served, or check the server's --tokenizer."
        )


def check_template(target: EvalTarget) -> CheckResult:
    server, reference = target.server, target.needed_reference()
    for number, passage in enumerate(reference.texts, start=1):
        if (got := tuple(server.tokenize(passage.text)[: len(passage.ids)])) != passage.ids:
            return _differs(server, f"text {number}", got, passage.ids)
    # The recipe's fields for the guard may switch thinking off, which the reference was rendered without.
    plain = {"max_tokens": 1, "return_token_ids": True, "chat_template_kwargs": None, "reasoning_effort": None}
    for each in reference.conversations:
        tools = {"tools": each.tools, "tool_choice": "none"} if each.tools else {}
        got = tuple(server.chat(each.messages, RenderedChat, **plain, **tools)["prompt_token_ids"])
        if got not in each.renderings:
            return _differs(server, f"the conversation with {each.name}", got, each.renderings[0])
    return CheckResult(
        "pass", f"{len(reference.texts)} texts and {len(reference.conversations)} conversations have the right tokens."
    )


def _differs(server: Server, what: str, got: Sequence[int], right: Sequence[int]) -> CheckResult:
    pairs = enumerate(zip(got, right, strict=False))
    at = next((place for place, (one, other) in pairs if one != other), min(len(got), len(right)))
    has, needs = (server.detokenize(ids[at : at + _SHOWN_TOKENS])[:_SHOWN_CHARACTERS] for ids in (got, right))
    return CheckResult("fail", f"From token {at} of {what}, the server has {has!r} and the reference {needs!r}.")
