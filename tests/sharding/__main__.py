"""Checks the shards of any recipe, checkpoint format, GPU and layout. Flags that are not listed go to vLLM."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.sharding.cases import Case
from tests.sharding.runner import ShardChecker

parser = argparse.ArgumentParser("python -m tests.sharding", description=__doc__, allow_abbrev=False)
parser.add_argument("recipe")
parser.add_argument("gpu")
parser.add_argument("count", type=int, help="the number of GPUs")
parser.add_argument("--vllm", help="the release")
parser.add_argument("--checkpoint", help="FAMILY:FORMAT, such as gemma:compressed_nvfp4, in place of the recipe's")
parser.add_argument("--without-patch", metavar="NAME")
known, flags = parser.parse_known_args()
case = Case(**vars(known), flags=" ".join(flags))
with tempfile.TemporaryDirectory() as scratch:
    outcome = ShardChecker([case], Path(scratch))(case)
for way, backends in outcome.backends.items():
    print(f"Read {way}: {', '.join(backends)}")
print("\n".join(outcome.errors) or "The shards add up to the checkpoint.")
sys.exit(bool(outcome.errors))
