"""Writes each family's BF16 source, exports and fixtures. Run `all_exports FOLDER` in the exporters' interpreter.

Each folder also gets `compared.json`, with the error of its weights against the source.
"""

import json
import sys
from pathlib import Path

from testkit.checkpoints import random_weights
from tests.exporters.cases import EXPORTS, IMITATIONS, LAYERS
from tests.exporters.manual_export import export_as_the_manual_says
from tests.exporters.sources import settings_of, write_source
from tests.exporters.tools import TOOLS
from tests.exporters.weight_comparison import compare, matrices_of


def write_all(root):
    for family in LAYERS:
        write_source(family, root / family / "bf16")
        tuned = write_source(family, root / family / "tuned", with_processor=True)
        export_as_the_manual_says(tuned, root / family / "manual")
    for family, storage in IMITATIONS:
        random_weights.write(
            root / family / f"fixture-{storage}", settings_of(family), getattr(random_weights, storage), LAYERS[family]
        )
    # llm-compressor comes last, since it changes how Transformers loads experts for the rest of the process.
    for family, storage in sorted(EXPORTS, key=lambda case: case[1].startswith("compressed")):
        TOOLS[storage](root / family / "bf16", LAYERS[family], root / family / storage)


def write_comparisons(root):
    sources = {name: matrices_of(root / name) for name in ("bf16", "tuned")}
    for folder in (folder for folder in root.iterdir() if folder.name not in sources):
        compared = compare(folder, sources["tuned" if folder.name == "manual" else "bf16"])
        (folder / "compared.json").write_text(json.dumps(compared))


if __name__ == "__main__":
    write_all(Path(sys.argv[1]))
    for each in LAYERS:
        write_comparisons(Path(sys.argv[1], each))
