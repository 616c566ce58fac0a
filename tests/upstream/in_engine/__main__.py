"""Run by an engine's interpreter: takes each recipe's command line as JSON, and prints the cases' results."""

import gc
import importlib
import json
import os
import sys
import tempfile
import traceback
from pathlib import Path

from serving.in_engine import sandbox

CASES = (
    "hidden_reasoning",
    "client_token_ids",
    "custom_tools",
    "video_frames",
    "audio_budget",
    "modelopt_wildcards",
    "gemma_rope",
    "partial_hits",
)


def _install_fake_gpu():
    sandbox.isolate(Path(tempfile.mkdtemp()))
    # With an empty list of devices vLLM keeps Triton, which the Mamba layers import. The Hopper plugin needs a GPU.
    os.environ.update(CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1", VLLM_PLUGINS="")
    gc.disable()  # the imports are faster
    from serving.in_engine.fake_gpu import cuda_platform

    cuda_platform.install()


def main(command_lines):
    _install_fake_gpu()
    from tests.upstream.in_engine.recipes import Recipes

    recipes, results, errors = Recipes(command_lines), {}, {}
    for case in CASES:
        try:
            results[case] = importlib.import_module(f"{__package__}.{case}").observe(recipes)
        except Exception:  # noqa: BLE001 - only that case's tests fail
            errors[case] = traceback.format_exc()
    print(json.dumps([results, errors]))


main(json.loads(sys.argv[1]))
