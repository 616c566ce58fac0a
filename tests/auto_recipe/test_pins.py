"""A branch is pinned to one commit, on a mock hub whose `main` moves."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download
from typer.testing import CliRunner

from serving.catalog.flags import adapter_path, last_values, parse_flags, speculative_config
from serving.catalog.gpus import find_gpu
from serving.catalog.plan import Overrides, plan_launch
from serving.catalog.recipes import Recipe
from serving.cli.app import build_app
from serving.engine.checkpoints import revisions
from serving.engine.checkpoints.hub import Hub
from serving.engine.checkpoints.pinned_plan import pin_plan
from serving.engine.checkpoints.revisions import save_pin
from serving.errors import CouldNotTellError, EngineError, UsageError
from serving.evaluation.reference_builder import fetch_checkpoint
from serving.preflight.checkpoints.hub import Repository

MODEL = {"config.json": {}, "model.safetensors": "weights"}
RECIPE = {"name": "mine", "checkpoint": "org/model", "gpus": {"h200": {}}}
NAMES = ("model", "draft", "words", "lora")


@pytest.fixture
def first_commits(hub):
    """The commit of each repository before any push."""
    for name in NAMES:
        hub.add(name, MODEL)
    return {name: hub.main(name) for name in NAMES}


def pinned_plan(*flags, said=None, **recipe):
    plan = plan_launch(Recipe.model_validate(RECIPE | recipe), find_gpu("h200"), Overrides(flags=flags))
    return pin_plan(plan, ([] if said is None else said).append)


def cli(*words):
    return CliRunner().invoke(build_app(), list(map(str, words)))


def commits_in(plan):
    flags = parse_flags(plan.flags)
    [adapter] = map(adapter_path, last_values(flags, "lora-modules"))
    assert Path(adapter, "model.safetensors").exists()
    return {
        "model": plan.option("revision"),
        "draft": speculative_config(flags)["revision"],
        "words": plan.option("tokenizer-revision"),
        "lora": Path(adapter).name,
    }


def test_every_repository_stays_at_its_commit_until_it_is_updated(hub, first_commits, tmp_path, monkeypatch):
    options = {"tokenizer": "org/words", "speculative-config": {"model": "org/draft"}}
    recipe, said = {"options": options, "adapters": {"sql": "org/lora"}}, []
    assert commits_in(pinned_plan(said=said, **recipe)) == first_commits
    assert all(f"org/{name} is at commit {commit}" in "".join(said) for name, commit in first_commits.items())

    hub.push(*NAMES)
    for name in NAMES:
        snapshot_download(f"org/{name}")  # Another program moves the cache's own refs.
    (file := tmp_path / "mine.yaml").write_text(json.dumps(RECIPE | recipe))
    assert cli("pull", file).stdout.count(first_commits["model"]) == 1
    assert commits_in(pinned_plan(**recipe)) == first_commits
    assert Repository("org/model", None).commit == fetch_checkpoint("org/model", None)[1] == first_commits["model"]
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        hub.requests.clear()
        assert (commits_in(pinned_plan(**recipe)), hub.requests) == (first_commits, [])

    assert f"It was at {first_commits['model']}" in cli("pull", "--update", file).stderr
    newest = {name: hub.main(name) for name in NAMES}
    hub.push(*NAMES)
    assert commits_in(pinned_plan(**recipe)) == newest


def test_serve_shows_the_commit_and_passes_it_on(hub, first_commits, tmp_path):
    (file := tmp_path / "mine.yaml").write_text(json.dumps(RECIPE))
    for _ in range(2):
        done = cli("serve", file, "--gpu", "h200", "--dry-run")
        assert f"--revision {first_commits['model']}" in done.stdout
        assert first_commits["model"] in done.stderr and "pull --update" in done.stderr
        hub.push("model")


@pytest.mark.parametrize("command", ["pull", "reference"])
def test_the_first_download_pins(hub, first_commits, command):
    cli("pull", "org/model") if command == "pull" else fetch_checkpoint("org/model", None)
    hub.push("model")
    snapshot_download("org/model")
    assert pinned_plan().commit == first_commits["model"]


def test_a_reference_uses_the_cached_snapshot_when_offline(hub, first_commits, monkeypatch):
    folder, commit = fetch_checkpoint("org/model", None)
    assert (commit, (folder / "model.safetensors").read_text()) == (first_commits["model"], "weights")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_checkpoint("org/model", None) == (folder, commit)
    with pytest.raises(CouldNotTellError, match="HF_HUB_OFFLINE"):
        fetch_checkpoint("org/draft", None)


def test_an_update_that_fails_leaves_the_pin(hub, first_commits):
    pinned_plan()
    hub.push("model")
    hub.rejected = {"model.safetensors"}
    assert isinstance(cli("pull", "--update", "org/model").exception, EngineError)
    assert pinned_plan().commit == first_commits["model"]


@pytest.mark.parametrize("ref_moved", [False, True])
def test_a_checkpoint_that_was_downloaded_before_there_were_pins_stays(hub, first_commits, ref_moved):
    snapshot_download("org/model")
    hub.push("model")
    if ref_moved:
        hf_hub_download("org/model", "config.json")
    assert pinned_plan().commit == first_commits["model"]


def test_a_recipes_own_cache_is_used(hub, first_commits, tmp_path):
    snapshot_download("org/model", cache_dir=tmp_path / "own")
    hub.push("model")
    assert pinned_plan(env={"HF_HUB_CACHE": str(tmp_path / "own")}).commit == first_commits["model"]


def test_a_commit_that_the_user_names_wins_and_moves_no_pin(hub, first_commits, tmp_path):
    pinned_plan()
    hub.push("model")
    (file := tmp_path / "vllm.yaml").write_text(json.dumps({"revision": (newest := hub.main("model"))}))
    plans = [pinned_plan(revision=newest), pinned_plan("--revision", newest), pinned_plan("--config", str(file))]
    assert [(plan.option("revision"), plan.flags.count("--revision")) for plan in plans] == [(newest, 1)] * 3
    assert pinned_plan().commit == first_commits["model"]


@pytest.mark.parametrize(
    ("flags", "repository"),
    [
        ("""--speculative-config '{"method": "mtp"}'""", "model"),
        ("--spec-method mtp --spec-tokens 2", "model"),
        ("--spec-model org/draft", "draft"),
        ("-sc.model org/draft -sc.revision=main", "draft"),
    ],
)
def test_the_draft_model_is_pinned_in_each_flag_spelling(first_commits, flags, repository):
    plan = pinned_plan(*shlex.split(flags))
    assert json.loads(plan.option("speculative-config"))["revision"] == first_commits[repository]


def test_code_and_configs_in_other_repositories_are_pinned(hub, first_commits):
    hub.add("model", {"config.json": {"auto_map": {"AutoModel": "org/words--modeling.Model"}}})
    plan = pinned_plan("--trust-remote-code", "--hf-config-path", "org/draft")
    assert plan.option("code-revision") == first_commits["words"]
    assert plan.option("hf-config-path").endswith(first_commits["draft"])


def test_an_engine_that_ignores_the_revision_gets_the_commits_folder(hub, first_commits):
    hub.add("draft", {"config.json": {"speculators_config": {"verifier": {"name_or_path": "org/model"}}}})
    omni, speculator = pinned_plan(engine="omni"), pinned_plan(checkpoint="org/draft")
    for plan, name in ((omni, "model"), (speculator, "draft")):
        assert plan.arguments[1] == str(hub.cache / f"models--org--{name}" / "snapshots" / first_commits[name])
        assert Path(plan.arguments[1], "model.safetensors").exists()
    assert speculator.option("revision") == first_commits["model"]


def test_replicas_that_start_together_agree(hub):
    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(lambda n: save_pin("org/model", None, f"{n:040}", Hub()), range(8)))) == 1


def test_nodes_need_one_commit_or_one_folder_of_pins(first_commits, tmp_path, monkeypatch):
    nodes = {"gpus": {"h200": {"count": 2, "nodes": 2}}}
    with pytest.raises(UsageError, match=first_commits["model"]):
        pinned_plan(**nodes)
    assert pinned_plan(revision=first_commits["model"], **nodes).commit == first_commits["model"]
    monkeypatch.setenv("PATCHBAY_PINS", str(tmp_path / "shared"))
    assert pinned_plan(**nodes).commit == first_commits["model"]


def test_an_engine_does_not_start_if_pinning_fails(hub, first_commits, monkeypatch):
    with pytest.raises(EngineError, match="has no revision 'v9'"):
        pinned_plan(revision="v9")
    pinned_plan()
    [file] = hub.cache.glob("*/patchbay/*.json")
    file.write_text(file.read_text().replace('"format":1', '"format":2'))
    with pytest.raises(EngineError, match="cannot be read"):
        pinned_plan()

    def read_only(*_):
        raise PermissionError(13, "Permission denied")

    snapshot_download("org/words")
    monkeypatch.setattr(revisions, "_write", read_only)
    assert pinned_plan(checkpoint="org/words").commit == first_commits["words"]
    with pytest.raises(EngineError, match="Cannot write"):
        pinned_plan(checkpoint="org/draft")


@pytest.mark.parametrize("revision", [None, "0" * 40])
def test_an_invalid_hub_id_gives_an_error_message(hub, revision):
    assert revisions.known_commit("org/a--b", None) is None
    with pytest.raises(EngineError, match="org/a--b cannot be fetched"):
        pinned_plan(checkpoint="org/a--b", revision=revision, engine="omni")
