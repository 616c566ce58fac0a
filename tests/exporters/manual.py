"""The script and the commands of docs/quantizing.md, and the environment that has the exporters."""

import re
import shlex
import subprocess
from pathlib import Path

from serving.environments.builder import tool_python

ROOT = Path(__file__).parents[2]
LOCK = Path(__file__).with_name("exporters.txt")
PAGE = (ROOT / "docs" / "quantizing.md").read_text()
SCRIPT = re.search(r"^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)[1]


def command(name, recipe, checkpoint, reference="", gpu="h200"):
    """The page's arguments for `patchbay NAME`, with these values in place of its examples."""
    values = {"nemotron-3": recipe, "./tuned-nvfp4": checkpoint, "tuned.json": reference, "h200": gpu}
    line = re.search(rf"^patchbay ({name} .*)", PAGE, re.MULTILINE)[1]
    return [str(values.get(word, word)) for word in shlex.split(line, comments=True)]


def run_with_exporters(module, *arguments):
    subprocess.run([tool_python(LOCK), "-m", f"tests.exporters.{module}", *arguments], cwd=ROOT, check=True)
