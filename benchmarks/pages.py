"""Helpers for the generated blocks of the manual."""

from collections.abc import Iterable, Sequence
from pathlib import Path


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)


def with_blocks(page: Path, blocks: dict[str, str]) -> str:
    """Return the page's text with each block placed between its `begin: NAME` and `end: NAME` comments."""
    text = page.read_text()
    for name, block in blocks.items():
        begin, end = (f"<!-- {edge}: {name} -->\n" for edge in ("begin", "end"))
        text = text[: text.index(begin)] + begin + block + text[text.index(end) :]
    return text
