"""Runs the manual's script in the exporters' interpreter. `manual_export FOLDER` exports a servable model."""

import json
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

from tests.exporters import manual
from tests.exporters.sources import write_servable


def export_as_the_manual_says(source, target):
    with tempfile.TemporaryDirectory() as scratch:
        script, samples = Path(scratch, "quantize.py"), Path(scratch, "samples.jsonl")
        script.write_text(manual.SCRIPT)
        samples.write_text("".join(json.dumps({"text": text[:200]}) + "\n" for text in manual.PAGE.split("\n## ")))
        with mock.patch.object(sys, "argv", list(map(str, (script, source, samples, target)))):
            runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as tuned:
        export_as_the_manual_says(write_servable(Path(tuned)), sys.argv[1])
