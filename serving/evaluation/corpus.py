"""The texts and conversations that references are made of."""

import random
from functools import cache
from typing import Any

from pydantic import BaseModel

from serving.catalog.documents import load_document
from serving.catalog.paths import CONFIGS

# About 20,000 tokens. The reference takes as much as it needs.
_LOG_ENTRIES = 500


class CorpusConversation(BaseModel):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None


class Corpus(BaseModel):
    texts: list[str]
    log: dict[str, list[str]]
    tools: list[dict[str, Any]]
    conversations: dict[str, CorpusConversation]

    def long_text(self) -> str:
        """Its quotations can be predicted only by attending far back."""
        draw, entries, lines = random.Random(0), [], ["The harbour's log"]
        for number in range(1, _LOG_ENTRIES):
            ship, port, cargo, remark = (
                draw.choice(self.log[kind]) for kind in ("ships", "ports", "cargoes", "remarks")
            )
            entries.append(f"The {ship} left for {port} with {draw.randint(11, 99)} crates of {cargo}.")
            lines.append(f"Entry {number}: {entries[-1]} {remark}")
            if number % 3 == 0:
                earlier = draw.randrange(number // 2)
                lines.append(f"The clerk reads out entry {earlier + 1}: {entries[earlier]}")
        return "\n".join(lines)


@cache
def load_corpus() -> Corpus:
    return load_document(CONFIGS / "evaluation" / "texts.yaml", Corpus)
