"""Prompts with known answers, which the gateway uses to detect a broken replica."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, JsonValue, StringConstraints

from serving.catalog.documents import Document


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class KnownAnswer(Document):
    ask: str = Field(min_length=1, description="The user's message.")
    expect: Annotated[tuple[Annotated[str, StringConstraints(min_length=1)], ...], BeforeValidator(as_list)] = Field(
        min_length=1, description="The response must contain one of these as whole words, in any case."
    )


class KnownAnswers(Document):
    prompts: tuple[KnownAnswer, ...] = Field(default=(), description="The prompts and their expected answers.")
    confirmed: bool = Field(
        default=False,
        description="The real checkpoint has been seen to pass these prompts, so one wrong answer quarantines a "
        "replica. Otherwise it takes more wrong answers than right ones.",
    )
    max_tokens: int = Field(
        default=64, gt=0, description="The token limit of each response. Leave room for a reasoning model's thinking."
    )
    request: dict[str, JsonValue] = Field(default_factory=dict, description="More fields for the chat request.")
