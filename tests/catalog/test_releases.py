"""Which vLLM release runs a recipe, and which of its settings apply there."""

import pytest

from serving.catalog.gpus import find_gpu
from serving.catalog.pin import current_pin
from serving.catalog.plan import Overrides, plan_launch
from serving.catalog.recipes import load_recipe
from serving.errors import UsageError

NEW, OLD = current_pin().vllm, current_pin().omni_vllm


@pytest.fixture
def plan(tmp_path):
    def make(text="", *flags, **overrides):
        (tmp_path / "mine.yaml").write_text(f"checkpoint: org/model\ngpus: {{h200: }}\n{text}")
        recipe = load_recipe(str(tmp_path / "mine.yaml"))
        return plan_launch(recipe, find_gpu("h200"), Overrides(flags=flags, **overrides))

    return make


@pytest.mark.parametrize(
    ("text", "overrides", "vllm"),
    [
        ("", {}, NEW),
        (f"vllm: {OLD}", {}, OLD),
        (f"vllm: v{OLD}", {}, OLD),
        (f"vllm: {OLD}", {"vllm": NEW}, NEW),
        ("", {"installed_vllm": OLD}, OLD),
        (f"vllm: {NEW}", {"installed_vllm": OLD}, NEW),
        ("engine: omni", {"installed_vllm": NEW}, current_pin().omni_vllm),
    ],
)
def test_the_release_is_the_users_then_the_recipes_then_the_installed_one(plan, text, overrides, vllm):
    assert plan(text, **overrides).vllm == vllm


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("vllm: 0.3", f"mine.yaml:3: vllm: Patchbay has no vLLM 0.3. It has {NEW}"),
        ("on-vllm: {newest: {}}", "'newest' is not a vLLM version"),
        (f"engine: omni\nvllm: {NEW}", "mine.yaml:4: the omni engine runs on vLLM"),
    ],
)
def test_a_release_that_is_not_pinned_is_rejected(plan, text, cause):
    with pytest.raises(UsageError, match=cause):
        plan(text)


def test_settings_for_one_release_reach_that_release_alone(plan):
    text = f"options: {{seed: 1}}\non-vllm: {{{OLD}: {{options: {{seed: 2}}, env: {{OLDER: 1}}}}}}"
    new, old = plan(text), plan(text, vllm=OLD)
    assert (new.flags[-2:], new.env.get("OLDER")) == (("--seed", "1"), None)
    assert (old.flags[-2:], old.env.get("OLDER")) == (("--seed", "2"), "1")


def test_settings_for_a_release_that_is_no_longer_pinned_load_with_one_warning(plan):
    gone = "on-vllm: {0.29.0: {options: {seed: 2}}}"
    made = plan(gone)
    assert made.flags == plan().flags
    assert made.warnings == (
        "Patchbay has no vLLM 0.29.0, so the settings of 'mine' under `on-vllm: 0.29.0` are not used.",
    )
    assert plan(f"on-vllm: {{{OLD}: {{options: {{seed: 2}}}}}}").warnings == ()
