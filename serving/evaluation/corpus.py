"""The texts and conversations that a reference scores."""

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
        """Generate a log whose repeated entries can be predicted only by attending far back."""
        rng, entries, lines = random.Random(0), [], ["The harbour's log"]
        for number in range(1, _LOG_ENTRIES):
            ship, port, cargo, remark = (
                rng.choice(self.log[kind]) for kind in ("ships", "ports", "cargoes", "remarks")
            )
            entries.append(f"The {ship} left for {port} with {rng.randint(11, 99)} crates of {cargo}.")
            lines.append(f"Entry {number}: {entries[-1]} {remark}")
            if number % 3 == 0:
                earlier = rng.randrange(number // 2)
                lines.append(f"The clerk reads out entry {earlier + 1}: {entries[earlier]}")
        return "\n".join(lines)


@cache
def load_corpus() -> Corpus:
    return load_document(CONFIGS / "evaluation" / "texts.yaml", Corpus)
