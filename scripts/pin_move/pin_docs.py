"""Keeps the manual's statements of the pins current. Other mentions of a release are facts about that release."""

import re
from collections.abc import Iterator
from pathlib import Path

from serving.catalog.pin import VERSION, current_pin

ROOT = Path(__file__).resolve().parents[2]

_STATEMENTS = {
    "README.md": ["It is vLLM {text}\n({omni} for Qwen3-Omni)"],
    "docs/architecture.md": [
        "| Text on vLLM {text} | Text recipes",
        "| Text on vLLM {omni} | Recipes",
        "`--vllm {omni}` |\n| Omni on vLLM {omni} |",
    ],
    "docs/images.md": ["| None | The GPU | {text} |", "VLLM={omni}", "`-vllm{omni}` | {omni} |", "`-omni` | {omni},"],
    "docs/kubernetes.md": ["VLLM={omni}", ".vllm={omni}"],
    "docs/recipes.md": [
        "run on vLLM {text}, and `omni` recipes on {omni}. A text recipe can stay on {omni}:",
        "vllm: {omni}\non-vllm:\n  {omni}:",
    ],
}


def documents() -> dict[Path, str]:
    pages = {}
    for page, statements in _STATEMENTS.items():
        text = (ROOT / page).read_text()
        for statement in statements:
            pattern = VERSION.pattern.join(map(re.escape, re.split(r"\{\w+\}", statement)))
            text, count = re.subn(
                pattern, statement.format(text=current_pin().vllm, omni=current_pin().omni_vllm), text
            )
            assert count, f"{page} no longer says: {statement}"
        pages[ROOT / page] = text
    return pages


def mentions(release: str) -> Iterator[str]:
    """For each page that names the release, the page and its lines."""
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]:
        if lines := [str(number) for number, line in enumerate(page.read_text().splitlines(), 1) if release in line]:
            yield f"{page.relative_to(ROOT)}: {', '.join(lines)}"
