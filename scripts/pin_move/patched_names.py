"""Names that a patch uses and its release lacks. A hunk can apply cleanly after upstream has removed what it needs."""

import ast
import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from scripts.pin_move.defined_names import DefinedNames
from scripts.pin_move.used_names import uses_in


def unresolved_names(patched: Path, stock: Path, files: Sequence[str]) -> Iterator[str]:
    """Yield the names in `files` that are unresolved in the patched site-packages, but not in the stock one."""
    after = _unresolved(patched, files)
    affected = sorted({file for file, _ in after if (stock / file).exists()})
    before = _unresolved(stock, affected) if affected else {}
    for (file, name), line in after.items():
        if (file, name) not in before:
            yield f"{file}:{line}, as patched: {name}"


def _unresolved(folder: Path, files: Sequence[str]) -> dict[tuple[str, str], int]:
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--exit-zero", "--select=F821"]
    findings = json.loads(subprocess.check_output([*command, "--output-format=json", *files], cwd=folder))
    found = {
        (str(Path(each["filename"]).relative_to(folder.resolve())), each["message"]): each["location"]["row"]
        for each in findings
    }
    defined = DefinedNames(folder)
    for file in files:
        uses = uses_in(ast.parse((folder / file).read_bytes()))
        found |= {(file, f"there is no {name}"): line for name, line in uses if not defined.has(name)}
    return found
