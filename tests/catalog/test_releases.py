"""Which vLLM release runs a recipe, and what becomes of the options that the newest has dropped."""

import pytest

from scripts.dropped_options import accepted_by, dropped_by
from serving.catalog.gpus import find_gpu
from serving.catalog.pin import current_pin
from serving.catalog.plan import Overrides, plan_launch
from serving.catalog.recipes import load_recipe
from serving.catalog.releases import dropped_options, vllm_release
from serving.errors import UsageError
from tests.terminal import patchbay

NEW, OLD = current_pin().vllm, "0.30.0"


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
        ("on-vllm: {0.29.0: {}}", "has no vLLM 0.29.0"),
        (f"engine: omni\nvllm: {NEW}", "mine.yaml:4: the omni engine runs on vLLM"),
    ],
)
def test_a_release_that_is_not_pinned_is_refused(plan, text, cause):
    with pytest.raises(UsageError, match=cause):
        plan(text)


def test_settings_for_one_release_reach_that_release_alone(plan):
    text = f"options: {{seed: 1}}\non-vllm: {{{OLD}: {{options: {{seed: 2}}, env: {{OLDER: 1}}}}}}"
    new, old = plan(text), plan(text, vllm=OLD)
    assert (new.flags[-2:], new.env.get("OLDER")) == (("--seed", "1"), None)
    assert (old.flags[-2:], old.env.get("OLDER")) == (("--seed", "2"), "1")


@pytest.mark.parametrize(
    ("given", "translated"),
    [
        (["--mamba_cache_mode=align", "--seed", "1"], ["--seed", "1"]),
        (["--no-disable-cascade-attn"], []),
        (["--no-enable-mamba-fine-grained-prefix-cache"], ["--no-enable-mamba-shared-prefix-checkpoint"]),
        (["--log-config-file=/my logs.json"], ["--logging-config.pylogging_config_file", "/my logs.json"]),
        (["--moe-backend", "flashinfer-moe-ep-mega-cutedsl"], ["--moe-backend", "flashinfer_moe_ep_cutedsl"]),
        (
            ["--structured-outputs-config.backend", "lm-format-enforcer"],
            ["--structured-outputs-config.backend", "auto"],
        ),
        (["-cc.pass_config.enable_sp=true"], []),
        (["-cc.pass_config", '{"enable_sp": true, "x": 1}'], ["--compilation-config.pass_config", '{"x": 1}']),
        (
            ["-cc", '{"mode": 3, "pass_config": {"enable_sp": true}}'],
            ["--compilation-config", '{"mode": 3, "pass_config": {}}'],
        ),
    ],
)
def test_a_dropped_option_is_translated_with_one_warning(plan, given, translated):
    base, new, old = plan().flags, plan("", *given), plan("", *given, vllm=OLD)
    assert (new.vllm, new.flags, len(new.warnings)) == (NEW, (*base, *translated), 1)
    assert (old.flags[-len(given) :], old.warnings) == (tuple(given), ())


def test_other_words_stay_as_they_were_typed(plan):
    given = ("-cc", '{"mode":3 }', "--chat-template={{ x }}", "--served_model_name", "mine", "a=b", "--seed=-1")
    made = plan("", *given)
    assert (made.flags[-len(given) :], made.warnings) == (given, ())


MEDUSA = "options: {speculative-config: {method: medusa}, mamba-cache-mode: align}"


def test_an_option_with_no_successor_keeps_the_older_release(plan):
    made = plan(MEDUSA)
    assert (made.vllm, made.flags) == (OLD, plan(MEDUSA, vllm=OLD).flags)
    assert made.warnings == (
        f"vLLM {NEW} has dropped --speculative-config.method=medusa, so 'mine' runs on vLLM {OLD}.",
    )


@pytest.mark.parametrize(
    ("overrides", "remedy"), [({"vllm": NEW}, "or on vLLM"), ({"installed_vllm": NEW}, "an image")]
)
def test_where_the_older_release_cannot_be_had_the_option_is_named(plan, overrides, remedy):
    with pytest.raises(UsageError, match=f"method=medusa.*{remedy}"):
        plan(MEDUSA, **overrides)


def test_serve_warns_once_and_goes_on():
    result = patchbay("serve", "nemotron-3", "--gpu", "h200", "--dry-run", "--", "--mamba-cache-mode", "align")
    assert (result.returncode, result.stderr.count("warning"), "mamba-cache-mode" in result.stdout) == (0, 1, False)


@pytest.mark.slow
def test_the_list_and_its_translations_are_true_of_the_real_parsers():
    assert dropped_options(NEW) == dropped_by(NEW), "Run `make dropped-options`."
    translations = vllm_release(NEW).translations
    assert set(translations) <= set(dropped_options(NEW))
    assert set(translations.values()) - {None} <= accepted_by(NEW)
