"""The shipped JSON Schemas accept the same files as the loader."""

import json

import jsonschema
import pytest
import yaml

from serving.catalog.documents import load_document
from serving.catalog.paths import CONFIGS
from serving.catalog.recipes import RECIPES, Recipe
from serving.errors import UsageError
from serving.gateway.config.schema import GatewayConfig, KeysFile
from testkit.terminal import patchbay

MODELS = {"recipe": Recipe, "gateway": GatewayConfig, "keys": KeysFile}
RECIPE = "checkpoint: a/b\ngpus: {h200: {count: 1}}\n"
GATEWAY = "models: {m: {replicas: ['http://a:1']}}\n"


def shipped(kind):
    return CONFIGS / "schemas" / f"{kind}.json"


def verdicts(kind, path):
    """Whether the schema accepts the file, and whether the loader does."""
    schema = json.loads(shipped(kind).read_text())
    # As in an editor, every key is a string.
    content = json.loads(json.dumps(yaml.safe_load(path.read_text())))
    by_schema = jsonschema.Draft7Validator(schema).is_valid(content)
    try:
        load_document(path, MODELS[kind])
    except UsageError:
        return by_schema, False
    return by_schema, True


@pytest.mark.parametrize("kind", MODELS)
def test_the_shipped_schemas_are_current_and_valid(kind):
    assert shipped(kind).read_text() == patchbay("schema", kind).stdout, "Run `make schemas`."
    jsonschema.Draft7Validator.check_schema(json.loads(shipped(kind).read_text()))


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_the_shipped_recipes_are_valid(path):
    assert verdicts("recipe", path) == (True, True)


@pytest.mark.parametrize(
    ("kind", "text", "accepted"),
    [
        ("recipe", "checkpoint: a/b\ngpus:\n  RTX 5090:\n  B200: [{count: '2'}, {count: 1}]\noptions:\n", True),
        ("recipe", RECIPE + "weights_gb: '1.5'\nrevision: 1234\nenv: {A: 1, B: true}\n", True),
        ("recipe", RECIPE + "known_answers: {max_tokens: 9, prompts: [{ask: x, expect: 42}]}\n", True),
        ("recipe", RECIPE + "option: {}\n", False),
        ("recipe", RECIPE + "engine: audio\n", False),
        ("recipe", "checkpoint: a/b\ngpus: {h200: {count: 0}}\n", False),
        ("recipe", "checkpoint: a/b\ngpus: {h200: {count: many}}\n", False),
        ("recipe", "gpus: {h200: {}}\n", False),
        ("gateway", "models: {m: {replicas: 'http://a:1/v1', guard: 'off', replica_concurrency: '8'}}\n", True),
        ("gateway", GATEWAY + "keys: {a: secret, b: [x, y], c: {key: z, models: m}}\ntimeouts:\n", True),
        ("gateway", "models: {m: {replica: ['http://a:1']}}\n", False),
        ("gateway", "models: {m: {replicas: [{host: a}]}}\n", False),
        ("gateway", GATEWAY + "timeouts: {drain: -1}\n", False),
        ("keys", "keys: {a: {key: x, requests_per_minute: 5}}\n", True),
        ("keys", f"keys: {{a: {{hash: 'sha256:{64 * '0'}', expires: '2027-01-31', batch: true}}}}\n", True),
        ("keys", "keys: {a: {models: [m]}}\n", False),
    ],
)
def test_the_schema_and_the_loader_agree(tmp_path, kind, text, accepted):
    (path := tmp_path / "file.yaml").write_text(text)
    assert verdicts(kind, path) == (accepted, accepted)
