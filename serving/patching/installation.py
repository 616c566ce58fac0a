"""An installed Python distribution, located through its interpreter and checked against its wheel's RECORD."""

import base64
import csv
import hashlib
import json
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from serving.errors import EngineError

_LOCATE = """
import importlib.metadata as metadata, json, sys
sys.path[:] = filter(None, sys.path)
found = next(iter(metadata.distributions(name=sys.argv[1])), None)
print(json.dumps(found and [found.version, str(found.locate_file("")), found.read_text("RECORD") or ""]))
"""


@dataclass(frozen=True)
class Installation:
    name: str
    version: str
    site_packages: Path
    record: str

    @property
    def release(self) -> str:
        """The version without a build label such as +cu129."""
        return self.version.partition("+")[0]

    @cached_property
    def _recorded_hashes(self) -> dict[str, str]:
        return {row[0]: row[1] for row in csv.reader(self.record.splitlines()) if len(row) > 1}

    def read(self, path: str) -> str:
        """Return a file's text. A missing file reads as empty, which is what a diff that adds it expects."""
        file = self.site_packages / path
        return file.read_bytes().decode(errors="surrogateescape") if file.exists() else ""

    def is_stock(self, path: str, text: str) -> bool:
        """Whether `text` is what the wheel shipped at `path`."""
        if path not in self._recorded_hashes:
            return not text
        digest = hashlib.sha256(text.encode(errors="surrogateescape")).digest()
        return self._recorded_hashes[path] == "sha256=" + base64.urlsafe_b64encode(digest).decode().rstrip("=")


def find_installation(python: Path, name: str) -> Installation | None:
    try:
        process = subprocess.run([python, "-B", "-c", _LOCATE, name], capture_output=True, text=True, check=True)
        found = json.loads(process.stdout.splitlines()[-1])
    except OSError as error:
        raise EngineError(f"Cannot run {python}: {error.strerror}.") from None
    except (subprocess.CalledProcessError, ValueError, IndexError):
        raise EngineError(f"{python} is not a working Python interpreter.") from None
    return Installation(name, found[0], Path(found[1]), found[2]) if found else None
