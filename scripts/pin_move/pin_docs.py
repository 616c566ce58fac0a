"""Updates the manual's statements of the pinned releases. Other mentions of a release are left for review."""

import re
import subprocess
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from serving.catalog.pin import VERSION, current_pin

ROOT = Path(__file__).resolve().parents[2]

# The passages of each page that state a pin.
_STATEMENTS = {
    "README.md": ["It is vLLM {text} ({omni} for Qwen3-Omni)"],
    "docs/docker.md": ["-b200` | {text} |", "VLLM={omni}", "-vllm{omni}` | {omni} |", "-omni` | {omni},"],
    "docs/kubernetes.md": ["VLLM={omni}", ".vllm={omni}"],
    "docs/support.md": [
        "run on vLLM {text}, and `omni` recipes on {omni},",
        "A text recipe can stay on {omni}:",
        "vllm: {omni}\non-vllm:\n  {omni}:",
    ],
}
# Records of earlier releases, and lock files.
_EXCLUDED = (":!tests/released", ":!*.txt")


def documents() -> dict[Path, str]:
    """Return the up-to-date text of each page that states a pin."""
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
    """Yield each file that names the release, in a variable's spelling too, with the line numbers."""
    spellings = [f"-e{release}", f"-e{release.replace('.', '_')}"]
    command = ["git", "grep", "--line-number", "--fixed-strings", *spellings, "--", *_EXCLUDED]
    found = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout.splitlines()
    for file, lines in groupby((line.split(":", 2) for line in found), key=itemgetter(0)):
        yield f"{file}: {', '.join(number for _, number, _ in lines)}"
