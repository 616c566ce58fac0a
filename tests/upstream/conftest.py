"""Unpatched vLLM behaviour that Patchbay relies on. One engine process runs every case."""

import json
import os
import subprocess

import pytest

from serving.catalog.gpus import find_gpu
from serving.catalog.plan import plan_launch
from serving.catalog.recipes import load_recipe
from testkit.checkpoints import configs, random_models
from tests.requests.conftest import GLM_TEMPLATE, NEMOTRON_TEMPLATE


def _text_model(folder, config, template):
    random_models.write_chatml(folder, config | {"vocab_size": 1024, "eos_token_id": 1001})
    (folder / "chat_template.jinja").write_text(template)
    return folder


def _command_lines(home):
    """Each recipe's command line on an H200, with a folder that has no weights in place of its checkpoint."""
    nemotron = configs.nemotron() | {"num_hidden_layers": 2, "hybrid_override_pattern": "M*"}
    folders = {
        "glm-5.3": _text_model(home / "glm", configs.glm(), GLM_TEMPLATE),
        "nemotron-3": _text_model(home / "nemotron", nemotron, NEMOTRON_TEMPLATE),
        "gemma-4": random_models.gemma(home / "gemma", layers=6),
    }
    return {
        recipe: ["serve", str(folder), *plan_launch(load_recipe(recipe), find_gpu("h200")).arguments[2:]]
        for recipe, folder in folders.items()
    }


@pytest.fixture(scope="session")
def observed(patched_python, tmp_path_factory, pytestconfig):
    """A function that returns the result of `observe` in the `in_engine` module of the given name."""
    home = tmp_path_factory.mktemp("upstream")
    command = [patched_python, "-m", "tests.upstream.in_engine", json.dumps(_command_lines(home))]
    environment = os.environ | {"TMPDIR": str(home)}
    stdout = subprocess.check_output(command, cwd=pytestconfig.rootpath, env=environment, text=True)
    results, errors = json.loads(stdout.splitlines()[-1])

    def result_of(case):
        if case in errors:
            raise RuntimeError(errors[case])
        return results[case]

    return result_of
