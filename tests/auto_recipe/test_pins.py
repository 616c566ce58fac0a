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
def first(hub):
    """The commit of each repository before any push."""
    for name in NAMES:
        hub.add(name, MODEL)
    return {name: hub.main(name) for name in NAMES}


def started(*flags, said=None, **recipe):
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


def test_every_repository_stays_at_its_commit_until_it_is_updated(hub, first, tmp_path, monkeypatch):
    options = {"tokenizer": "org/words", "speculative-config": {"model": "org/draft"}}
    recipe, said = {"options": options, "adapters": {"sql": "org/lora"}}, []
    assert commits_in(started(said=said, **recipe)) == first
    assert all(f"org/{name} is at commit {commit}" in "".join(said) for name, commit in first.items())

    hub.push(*NAMES)
    for name in NAMES:
        snapshot_download(f"org/{name}")  # Another program moves the cache's own refs.
    (file := tmp_path / "mine.yaml").write_text(json.dumps(RECIPE | recipe))
    assert cli("pull", file).stdout.count(first["model"]) == 1
    assert commits_in(started(**recipe)) == first
    assert Repository("org/model", None).commit == fetch_checkpoint("org/model", None)[1] == first["model"]
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        hub.asked.clear()
        assert (commits_in(started(**recipe)), hub.asked) == (first, [])

    assert f"It was at {first['model']}" in cli("pull", "--update", file).stderr
    newest = {name: hub.main(name) for name in NAMES}
    hub.push(*NAMES)
    assert commits_in(started(**recipe)) == newest


def test_serve_shows_the_commit_and_passes_it_on(hub, first, tmp_path):
    (file := tmp_path / "mine.yaml").write_text(json.dumps(RECIPE))
    for _ in range(2):
        done = cli("serve", file, "--gpu", "h200", "--dry-run")
        assert f"--revision {first['model']}" in done.stdout
        assert first["model"] in done.stderr and "pull --update" in done.stderr
        hub.push("model")


@pytest.mark.parametrize("command", ["pull", "reference"])
def test_the_first_download_pins(hub, first, command):
    cli("pull", "org/model") if command == "pull" else fetch_checkpoint("org/model", None)
    hub.push("model")
    snapshot_download("org/model")
    assert started().commit == first["model"]


def test_a_reference_uses_the_cached_snapshot_when_offline(hub, first, monkeypatch):
    folder, commit = fetch_checkpoint("org/model", None)
    assert (commit, (folder / "model.safetensors").read_text()) == (first["model"], "weights")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_checkpoint("org/model", None) == (folder, commit)
    with pytest.raises(CouldNotTellError, match="HF_HUB_OFFLINE"):
        fetch_checkpoint("org/draft", None)


def test_an_update_that_fails_leaves_the_pin(hub, first):
    started()
    hub.push("model")
    hub.refused = {"model.safetensors"}
    assert isinstance(cli("pull", "--update", "org/model").exception, EngineError)
    assert started().commit == first["model"]


@pytest.mark.parametrize("ref_moved", [False, True])
def test_a_checkpoint_that_was_downloaded_before_there_were_pins_stays(hub, first, ref_moved):
    snapshot_download("org/model")
    hub.push("model")
    if ref_moved:
        hf_hub_download("org/model", "config.json")
    assert started().commit == first["model"]


def test_a_recipes_own_cache_is_looked_in(hub, first, tmp_path):
    snapshot_download("org/model", cache_dir=tmp_path / "own")
    hub.push("model")
    assert started(env={"HF_HUB_CACHE": str(tmp_path / "own")}).commit == first["model"]


def test_a_commit_that_the_user_names_wins_and_moves_no_pin(hub, first, tmp_path):
    started()
    hub.push("model")
    (file := tmp_path / "vllm.yaml").write_text(json.dumps({"revision": (newest := hub.main("model"))}))
    plans = [started(revision=newest), started("--revision", newest), started("--config", str(file))]
    assert [(plan.option("revision"), plan.flags.count("--revision")) for plan in plans] == [(newest, 1)] * 3
    assert started().commit == first["model"]


@pytest.mark.parametrize(
    ("flags", "repository"),
    [
        ("""--speculative-config '{"method": "mtp"}'""", "model"),
        ("--spec-method mtp --spec-tokens 2", "model"),
        ("--spec-model org/draft", "draft"),
        ("-sc.model org/draft -sc.revision=main", "draft"),
    ],
)
def test_each_spelling_of_a_draft(first, flags, repository):
    plan = started(*shlex.split(flags))
    assert json.loads(plan.option("speculative-config"))["revision"] == first[repository]


def test_code_and_configs_in_other_repositories(hub, first):
    hub.add("model", {"config.json": {"auto_map": {"AutoModel": "org/words--modeling.Model"}}})
    plan = started("--trust-remote-code", "--hf-config-path", "org/draft")
    assert plan.option("code-revision") == first["words"]
    assert plan.option("hf-config-path").endswith(first["draft"])


def test_an_engine_that_ignores_the_revision_gets_the_commits_folder(hub, first):
    hub.add("draft", {"config.json": {"speculators_config": {"verifier": {"name_or_path": "org/model"}}}})
    omni, speculator = started(engine="omni"), started(checkpoint="org/draft")
    for plan, name in ((omni, "model"), (speculator, "draft")):
        assert plan.arguments[1] == str(hub.cache / f"models--org--{name}" / "snapshots" / first[name])
        assert Path(plan.arguments[1], "model.safetensors").exists()
    assert speculator.option("revision") == first["model"]


def test_replicas_that_start_together_agree(hub):
    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(lambda n: save_pin("org/model", None, f"{n:040}", Hub()), range(8)))) == 1


def test_nodes_need_one_commit_or_one_folder_of_pins(first, tmp_path, monkeypatch):
    nodes = {"gpus": {"h200": {"count": 2, "nodes": 2}}}
    with pytest.raises(UsageError, match=first["model"]):
        started(**nodes)
    assert started(revision=first["model"], **nodes).commit == first["model"]
    monkeypatch.setenv("PATCHBAY_PINS", str(tmp_path / "shared"))
    assert started(**nodes).commit == first["model"]


def test_nothing_starts_unpinned(hub, first, monkeypatch):
    with pytest.raises(EngineError, match="has no revision 'v9'"):
        started(revision="v9")
    started()
    [file] = hub.cache.glob("*/patchbay/*.json")
    file.write_text(file.read_text().replace('"format":1', '"format":2'))
    with pytest.raises(EngineError, match="cannot be read"):
        started()

    def read_only(*_):
        raise PermissionError(13, "Permission denied")

    snapshot_download("org/words")
    monkeypatch.setattr(revisions, "_write", read_only)
    assert started(checkpoint="org/words").commit == first["words"]
    with pytest.raises(EngineError, match="Cannot write"):
        started(checkpoint="org/draft")


@pytest.mark.parametrize("revision", [None, "0" * 40])
def test_an_invalid_hub_id_gives_an_error_message(hub, revision):
    assert revisions.known_commit("org/a--b", None) is None
    with pytest.raises(EngineError, match="org/a--b cannot be fetched"):
        started(checkpoint="org/a--b", revision=revision, engine="omni")
