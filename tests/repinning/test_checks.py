"""What `make move` lists once the pin is written."""

import pytest

from scripts.pin_move import checks, names, pin_docs
from serving.catalog.pin import current_pin
from serving.catalog.recipes import load_recipe, shipped_recipe_names
from serving.messages.probes import Presence
from serving.verify.probe_runner import ProbeResult


@pytest.mark.parametrize(
    ("stock", "patched", "named", "message"),
    [
        ("present", "absent", True, None),
        ("absent", "absent", False, None),
        ("present", "present", False, "no patch in the series names it: why"),
        ("present", "present", True, "its patch does not fix it: why"),
        ("present", "could-not-run", True, "no verdict when patched: why"),
        ("not-applicable", "not-applicable", False, "no verdict when patched: why"),
        ("could-not-run", "absent", True, "no verdict on stock: why"),
        ("absent", "absent", True, "Drop its patch"),
    ],
)
def test_a_probe_must_find_its_bug_only_on_stock(stock, patched, named, message):
    before, after = ([ProbeResult("probe", Presence(verdict), "why")] for verdict in (stock, patched))
    problems = list(checks.probe_problems(before, after, ["probe"] * named))
    assert [message in problem for problem in problems] == [True] * bool(message)


def test_a_setting_for_an_unpinned_release_is_listed(tmp_path):
    (tmp_path / "mine.yaml").write_text("checkpoint: a/b\ngpus: {h200: {on-vllm: {0.1.0: {options: {seed: 1}}}}}")
    [problem] = checks.check_recipes(map(load_recipe, [*shipped_recipe_names(), str(tmp_path / "mine.yaml")]))
    assert problem.startswith("mine: `on-vllm: 0.1.0` no longer applies")


def test_a_bug_that_another_series_fixes_names_that_patch():
    found = [ProbeResult("forced-call-schema", Presence.PRESENT, "why")]
    [problem] = checks.probe_problems(found, found, [])
    assert f"(port vllm-{current_pin().vllm}/enforce-forced-call-schema.patch)" in problem


def test_a_name_that_the_new_release_has_gained_is_listed():
    vllm = current_pin().omni_vllm
    listed = ["# A comment", "vllm.no_longer_used", "vllm.SamplingParams", *names.expected_missing_names(vllm)]
    [step] = names.gained_names("\n".join(listed), vllm)
    assert f"vLLM {vllm} has vllm.SamplingParams." in step


def test_a_release_is_looked_for_outside_the_manual_too():
    files = {mention.partition(":")[0] for mention in pin_docs.mentions(current_pin().omni_vllm)}
    assert {"configs/recipes/glm-5.3.yaml", "CHANGELOG.md"} <= files
