"""The commands of docs/quantizing.md, on a checkpoint that its script has exported with the real ModelOpt."""

import json

import pytest

from serving.catalog.paths import home
from testkit.engines.random_stack import HOPPER_EXPERTS, SMALL, needs_hopper
from testkit.terminal import PATCHBAY, patchbay, running_stack
from tests.exporters import manual

pytestmark = needs_hopper

RECIPE = "nemotron-3"


@pytest.fixture(scope="module")
def exported():
    """Cached between runs, since it needs the exporters installed."""
    folder = home() / "test-checkpoints" / "nemotron-exported"
    if not (reference := folder / "reference.json").exists():
        manual.run_with_exporters("manual_export", folder)
        done = patchbay(*manual.command("reference", RECIPE, folder, reference))
        assert done.returncode == 0, done.stderr
    return folder


def test_the_manuals_export_is_served_and_passes_its_evaluation(exported, tmp_path):
    # Random weights would fail the known-answer check.
    options = ["--port", "{port}", "--guard", "off", "--no-spare", "--", *SMALL, "--enforce-eager"]
    with running_stack([*PATCHBAY, *manual.command("up", RECIPE, exported), *options], tmp_path) as stack:
        stack.wait_for(" is ready")
        arguments = manual.command("eval", RECIPE, exported, exported / "reference.json")
        done = patchbay(*arguments, "--url", stack.url, "--json")
        log = stack.engine_log(r"\S+").read_text()
    print(done.stdout, done.stderr)
    outcomes = {part["name"]: part["outcome"] for part in json.loads(done.stdout)["parts"]}
    assert [outcomes[name] for name in ("template", "texts", "long", "decoding")] == ["pass"] * 4
    # Random weights may never finish a tool call or their reasoning, and then those checks are inconclusive.
    assert "fail" not in outcomes.values()
    assert HOPPER_EXPERTS in log
