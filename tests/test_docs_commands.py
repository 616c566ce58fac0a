"""Checks that Patchbay accepts the commands and files that the manual shows."""

import json
import re
import shlex
from pathlib import Path

import jsonschema
import pytest
import typer.main
import yaml

from serving.catalog.documents import load_document
from serving.catalog.gpus import GpuFile, find_gpu
from serving.catalog.recipes import Recipe, shipped_recipe_names
from serving.cli.app import build_app
from serving.gateway.config.schema import GatewayConfig, KeysFile
from testkit.terminal import patchbay

ROOT = Path(__file__).parents[1]
TEXT = "\n".join(page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))])
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
BLOCKS = FENCE.findall(TEXT)
LINES = [line for kind, block in BLOCKS if kind in ("sh", "console") for line in block.replace("\\\n", "").splitlines()]
SPANS = [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", FENCE.sub("", TEXT))]


def uses(program, sources):
    """Return the arguments of each use of the program."""
    found = (re.search(rf"(?:^|^\$ |=\S+ +|-- |gateway ){program} (.*)", source) for source in sources)
    return sorted({tuple(shlex.split(match[1], comments=True)) for match in found if match})


def subcommand(words):
    command, words = typer.main.get_command(build_app()), list(words)
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        command = command.commands[words.pop(0)]
    return command, words


@pytest.mark.parametrize("words", uses("patchbay", LINES), ids=" ".join)
def test_a_command_line_parses_and_names_what_exists(words):
    command, rest = subcommand(words[: words.index(">")] if ">" in words else words)
    # A ledger argument must be an existing file.
    rest = [__file__ if word.endswith(".db") else word for word in rest]
    given = command.make_context("patchbay", rest).params
    for name in [*(given.get("recipes") or ()), given.get("recipe"), given.get("target")]:
        assert name is None or name in shipped_recipe_names() or "/" in name or name.endswith(".yaml")
    if given.get("gpu"):
        find_gpu(given["gpu"])
    if given.get("dry_run"):
        assert "vllm serve" in patchbay(*words).stdout


@pytest.mark.parametrize("words", uses("patchbay", SPANS), ids=" ".join)
def test_a_command_in_the_text_has_those_options(words):
    command, rest = subcommand(words)
    known = {spelling for option in command.params for spelling in option.opts + option.secondary_opts}
    assert set(re.findall(r"--[\w-]+", " ".join(rest).partition("-- ")[0])) <= known | {"--help"}


def test_make_has_every_target():
    makefiles = "\n".join(path.read_text() for path in [ROOT / "Makefile", *ROOT.glob("make/*.mk")])
    named = {word for words in uses("make", LINES + SPANS) for word in words if "=" not in word}
    assert "run" in named
    assert named <= set(re.findall(r"^([\w-]+):", makefiles, re.MULTILINE))


def test_compose_has_every_profile():
    services = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"].values()
    named = set(re.findall(r"--profile ([\w.-]+)", TEXT))
    assert named
    assert named <= {profile for service in services for profile in service.get("profiles", ())}


def test_every_path_into_the_repository_exists():
    folders = "serving|configs|docker|helm|tests|scripts|benchmarks|patches"
    paths = {path for span in SPANS for path in re.findall(rf"(?:^| )((?:{folders})/[a-z0-9_./-]*)(?: |$)", span)}
    assert paths
    assert {path for path in paths if not (ROOT / path).exists()} <= {
        "docker/local/granite.yaml",
        "docker/local/keys.yaml",
    }


@pytest.mark.parametrize(
    "block", [block for kind, block in BLOCKS if kind == "yaml"], ids=lambda block: block.splitlines()[0]
)
def test_a_yaml_example_loads(block, tmp_path):
    keys, path = yaml.safe_load(block).keys(), tmp_path / "example.yaml"
    if "recipes" in keys:
        jsonschema.validate(yaml.safe_load(block), json.loads((ROOT / "helm/values.schema.json").read_text()))
        return
    model_by_key = {"models": GatewayConfig, "keys": KeysFile, "card": GpuFile}
    model = next((model for key, model in model_by_key.items() if key in keys), Recipe)
    # Complete a recipe fragment with the required keys.
    path.write_text(block + "checkpoint: a/b\ngpus: {h200: }\n" * (model is Recipe and "checkpoint" not in keys))
    assert load_document(path, model)
