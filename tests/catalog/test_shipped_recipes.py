import json
import os
import subprocess
from pathlib import Path

import pytest

from serving.auto_recipe import parsers
from serving.catalog.gpus import all_gpus, find_gpu
from serving.catalog.pin import current_pin
from serving.catalog.plan import Overrides, plan_launch, presets
from serving.catalog.recipes import load_recipe, shipped_recipe_names
from serving.engine.launch import Launch
from serving.environments.builder import engine_python

RECIPES = [load_recipe(name) for name in shipped_recipe_names()]
PINNED, *OTHERS = current_pin().engines()


def launches(variant, vllm):
    for recipe in (recipe for recipe in RECIPES if recipe.engine == variant):
        for gpu, layouts in recipe.gpus.items():
            for layout in (layout for layout in layouts if not layout.unsupported):
                plan = plan_launch(recipe, find_gpu(gpu), Overrides(gpu_count=layout.count, vllm=vllm))
                for rank in range(layout.nodes):
                    launch = Launch(plan=plan, devices=[], host="127.0.0.1", port=1, node_rank=rank, leader="leader")
                    name = f"{recipe.name} on {layout.count} x {gpu}, node {rank}"
                    yield name, {"arguments": launch.arguments, "env": list(launch.settings)}


def launches_of_bare_checkpoints():
    chosen = [parsers.Parsers(each.parser, each.reasoning) for each in (*parsers.SYNTAXES, *parsers.INSTRUCTIONS)]
    others = (parsers.ALWAYS_REASONS, parsers.REASONS_ON_REQUEST, *parsers.BY_REASONING_TAG.values())
    for each in (*chosen, *parsers.BY_ARCHITECTURE.values(), *(parsers.Parsers("hermes", name) for name in others)):
        flags = ["--tool-call-parser", each.tool, *(["--reasoning-parser", each.reasoning] if each.reasoning else [])]
        yield " ".join(flags), {"arguments": ["serve", "org/model", "--enable-auto-tool-choice", *flags], "env": []}


@pytest.mark.move
@pytest.mark.parametrize(("variant", "vllm"), [PINNED, *(pytest.param(*e, marks=pytest.mark.slow) for e in OTHERS)])
def test_upstreams_own_parser_accepts_every_command(variant, vllm):
    shipped = dict(launches(variant, vllm)) | dict(launches_of_bare_checkpoints())
    good = next(iter(shipped.values()))
    invalid = {
        "an unknown flag": good | {"arguments": [*good["arguments"], "--max-modle-len", "1"]},
        "an unknown parser": good | {"arguments": [*good["arguments"], "--reasoning-parser", "glm99"]},
        "an unknown variable": good | {"env": ["VLLM_NO_SUCH_THING"]},
    }
    result = subprocess.run(
        [engine_python(variant, vllm=vllm), Path(__file__).with_name("parse_in_engine.py"), variant],
        input=json.dumps(shipped | invalid),
        env=os.environ | presets(find_gpu("cpu"), vllm),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    errors = {name: error for name, error in json.loads(result.stdout.splitlines()[-1]).items() if error}
    assert set(errors) == set(invalid), errors


@pytest.mark.parametrize("recipe", [recipe for recipe in RECIPES if not recipe.cpu_only], ids=lambda r: r.name)
def test_a_gpu_recipe_covers_every_gpu_and_is_complete(recipe):
    assert set(recipe.gpus) == {name for name, gpu in all_gpus().items() if gpu.card}
    assert recipe.options["enable-auto-tool-choice"] and recipe.options["tool-call-parser"]
    assert recipe.options.get("max-model-len") or recipe.stages[0]["max_model_len"]
    assert recipe.known_answers.prompts


@pytest.mark.parametrize("recipe", [recipe for recipe in RECIPES if recipe.engine == "omni"], ids=lambda r: r.name)
def test_stages_use_every_gpu_and_oversubscribe_none(recipe):
    for layout in (layout for layouts in recipe.gpus.values() for layout in layouts if not layout.unsupported):
        utilization = dict.fromkeys(map(str, range(layout.count)), 0)
        for stage in layout.stages.values():
            for device in stage["devices"].split(","):
                utilization[device] += stage["gpu_memory_utilization"]
        assert all(0 < total < 0.95 for total in utilization.values()), utilization
