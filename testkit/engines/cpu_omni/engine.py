"""Starts `patchbay serve` of a Qwen3-Omni checkpoint on the CPU."""

import json
import os
from pathlib import Path

from serving.catalog.recipes import load_recipe
from testkit.engines.standalone import patched_engine

HERE = Path(__file__).parent
# With no visible device, rather than an invalid one, vLLM assumes that Triton works.
ENV = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": 1, "VLLM_USE_V2_MODEL_RUNNER": 1}
OPTIONS = {"dtype": "bfloat16", "moe-backend": "auto", "max-model-len": 2048, "max-num-seqs": 4}
OPTIONS |= {"kv-cache-memory-bytes": "64M", "parallel-stage-init": True}


def write_recipe(checkpoint):
    stages = {number: {"devices": "0", "max_num_batched_tokens": 4096} for number in range(3)}
    recipe = {"checkpoint": str(checkpoint), "engine": "omni", "options": load_recipe("qwen3-omni").options | OPTIONS}
    (file := checkpoint / "recipe.yaml").write_text(
        json.dumps(recipe | {"env": ENV, "stages": stages, "gpus": {"cpu": {}}})
    )
    return file


def cpu_omni_engine(folder, recipe, *flags):
    path = os.pathsep.join(map(str, (HERE, HERE.parents[2])))
    return patched_engine(folder, recipe, *flags, env={"PYTHONPATH": path, "OMP_NUM_THREADS": "1"})
