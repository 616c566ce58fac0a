"""From recipes and checkpoints to the chart's engines: layouts, images and flags."""

import json

import pytest
import yaml

from serving.catalog.documents import load_document
from serving.catalog.gpus import all_gpus, find_gpu
from serving.catalog.plan import Overrides, plan_launch
from serving.catalog.recipes import load_recipe, shipped_recipe_names
from serving.catalog.references import load_reference
from serving.errors import DoesNotFitError
from serving.gateway.config.schema import GatewayConfig
from tests.deploy.chart.cluster import CHART, engine_pods, pods_of, rendered
from tests.deploy.chart.fake_kubelet import expand
from tests.deploy.chart.values import EVERY_OPTION
from tests.deploy.images import NEWEST, OLDER, VERSION, kind_of

pytestmark = pytest.mark.deploy

CUSTOM_RECIPE = f"""checkpoint: a/b
on-vllm: {{{OLDER}: {{env: {{A: 1}}}}}}
gpus:
  h200: {{on-vllm: {{{OLDER}: {{options: {{max-num-seqs: 8}}}}}}}}
"""
# With no `weights-gb`: the chart does not check a custom recipe's weights against GPU memory.
CUSTOM_LAYOUTS = {
    "mixed": "gpus: {h200: [{count: 4}, {count: 16, nodes: 2}, {count: 2}], b200: {unsupported: too new}, cpu: }",
    "twice": f"vllm: {OLDER}\ngpus: {{H100: [{{count: 4, nodes: 2}}, {{count: 4}}], b200: {{count: 3, nodes: 3}}}}",
    "staged": "engine: omni\ngpus: {RTX 5090: [{count: 4}, {count: 2}]}",
}


@pytest.mark.parametrize("gpu", [*all_gpus(), "h100"])
@pytest.mark.parametrize("custom", [False, True], ids=["shipped", "custom"])
def test_the_charts_layout_rules_equal_the_catalogs(namespace, tmp_path, gpu, custom):
    recipes = {name: (load_recipe(name), {}) for name in ([] if custom else shipped_recipe_names())}
    for name, text in CUSTOM_LAYOUTS.items() if custom else ():
        (file := tmp_path / f"{name}.yaml").write_text(f"checkpoint: a/b\n{text}\n")
        recipes[name] = load_recipe(str(file)), {"file": file.read_text()}

    for count in (None, 1, 2, 3, 4, 8, 16, 17, 18, 1000):
        entries, plans = {}, {}
        for name, (recipe, given) in list(recipes.items()):
            entry = given | {"gpu": gpu} | ({"gpuCount": count} if count else {})
            try:
                plans[name], entries[name] = plan_launch(recipe, find_gpu(gpu), Overrides(gpu_count=count)), entry
            except DoesNotFitError:
                output = namespace.helm(
                    "template", "site", CHART, values={"recipes": {name: entry}}, check=False
                ).stderr
                if count:
                    assert f"recipes.{name}.gpuCount: there is no layout for {count} x {gpu}" in output
                else:
                    assert f"recipes.{name}: it does not run on {gpu}" in output
                    del recipes[name]
        pods = engine_pods(rendered(namespace, {"recipes": entries}).values())
        for name, plan in plans.items():
            its_pods = [pod for pod in pods if pod["metadata"]["name"] == f"site-{name.replace('.', '-')}"]
            assert len(its_pods) == min(plan.nodes, 2), (name, count)  # a leader's template, and a worker's
            for [container] in (pod["spec"]["containers"] for pod in its_pods):
                assert container["image"] == f"patchbay:{VERSION}-{kind_of(plan.gpu.name, plan.engine, plan.vllm)}"
                per_node = container["resources"].get("limits", {}).get("nvidia.com/gpu", 0)
                assert per_node == plan.gpu_count // plan.nodes, (name, count)
                assert (f"--gpu-count={plan.gpu_count}" in container["args"]) == bool(plan.gpu.card)


def test_user_text_is_escaped(namespace):
    text = '$(HF_TOKEN) $$ "quoted": {{ .Values }}\nsecond line # not a comment'
    entry = {"flags": ["--chat-template", text, 1048576, {"a": 1}], "env": {"A": text, "B": True, "C": 4000000}}
    [pod] = engine_pods(rendered(namespace, {"recipes": {"demo": entry}}).values())
    [container], secrets = pod["spec"]["containers"], {"HF_TOKEN": "leaked"}
    assert [expand(word, secrets) for word in container["args"][-3:]] == [text, "1048576", '{"a":1}']
    assert [expand(variable["value"], secrets) for variable in container["env"][1:4]] == [text, "1", "4000000"]


def test_a_reference_reaches_the_gateway_unless_it_is_of_another_checkpoint(namespace, tmp_path):
    text = load_recipe("demo").reference.read_text()
    recipes = {"gemma-4": {"gpu": "h200", "referenceFile": text}, "demo": {"checkpoint": "a/b"}}
    for name, content in rendered(namespace, {"recipes": recipes})["ConfigMap", "site-config"]["data"].items():
        (tmp_path / name).write_text(content)
    models = load_document(tmp_path / "_gateway.yaml", GatewayConfig).models
    assert models["gemma-4"].reference == load_reference(load_recipe("demo").reference)
    assert models["demo"].reference is None


def test_a_custom_recipe_gets_its_gpus_however_it_is_saved(namespace):
    text = "\ufeffname: My Model\r\ncheckpoint: a/b\r\ngpus:\r\n  RTX 5090:\r\n    - count: '2'\r\n    - count: 4\r\n"
    for count, expected in [({}, 2), ({"gpuCount": 8}, 8)]:
        manifests = rendered(namespace, {"gpu": "rtx5090", "recipes": {"mine": {"file": text, **count}}})
        [pod] = engine_pods(manifests.values())
        assert pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": expected}
        assert list(yaml.safe_load(manifests["ConfigMap", "site-config"]["data"]["_gateway.yaml"])["models"]) == [
            "My Model"
        ]


@pytest.mark.parametrize(
    ("engines", "entry", "kind", "variable"),
    [
        ({}, {"file": CUSTOM_RECIPE}, "h200", None),
        ({}, {"file": f"{CUSTOM_RECIPE}vllm: v{OLDER}\n"}, f"h200-vllm{OLDER}", None),
        ({}, {"file": f"{CUSTOM_RECIPE}vllm: {OLDER}\n", "vllm": NEWEST}, "h200", NEWEST),
        ({"vllm": OLDER}, {"file": CUSTOM_RECIPE}, f"h200-vllm{OLDER}", OLDER),
        ({"vllm": NEWEST}, {"file": f"{CUSTOM_RECIPE}engine: omni\n"}, "h200-omni", None),
    ],
)
def test_the_engine_and_its_check_get_the_image_of_the_recipes_release(namespace, engines, entry, kind, variable):
    values = {"gpu": "h200", "check": {"enabled": True}, "engines": engines, "recipes": {"mine": entry}}
    manifests = rendered(namespace, values)
    for manifest in (manifests["StatefulSet", "site-mine"], manifests["Job", "site-mine-check"]):
        [container] = manifest["spec"]["template"]["spec"]["containers"]
        assert container["image"] == f"patchbay:{VERSION}-{kind}"
        assert {found["name"]: found.get("value") for found in container["env"]}.get("PATCHBAY_VLLM") == variable


@pytest.mark.parametrize(
    ("gpu", "entry", "flags", "gpus", "cache"),
    [
        ("", {"checkpoint": "a/b"}, ["--gpu=cpu"], 0, "32Gi"),
        (
            "RTX 5090",
            {"checkpoint": "a/b", "revision": "v1"},
            ["--gpu=rtx5090", "--gpu-count=1", "--revision=v1"],
            1,
            "47Gi",
        ),
        ("h200", {"checkpoint": "/models/$(A) b", "gpuCount": 4}, ["--gpu=h200", "--gpu-count=4"], 4, "16Gi"),
    ],
)
def test_a_checkpoint_needs_no_recipe(namespace, tmp_path, gpu, entry, flags, gpus, cache):
    recipes = {"My.model": entry | {"gateway": {"aliases": "default"}}}
    manifests = rendered(namespace, EVERY_OPTION | {"gpu": gpu, "recipes": recipes})
    engines = manifests["StatefulSet", "site-my-model"]
    for manifest, own in [(engines, ["--name=My.model"]), (manifests["Job", "site-my-model-check"], [])]:
        words = [expand(word, {"A": "x"}) for word in pods_of(manifest)[0]["spec"]["containers"][0]["args"]]
        assert words[: words.index("--")] == [entry["checkpoint"], *flags, *own]
        assert ("--max-model-len=auto" in words) == (manifest is not engines)
    assert pods_of(engines)[0]["spec"]["containers"][0]["resources"].get("limits", {}).get("nvidia.com/gpu", 0) == gpus
    assert engines["spec"]["volumeClaimTemplates"][0]["spec"]["resources"]["requests"]["storage"] == cache
    (file := tmp_path / "gateway.yaml").write_text(manifests["ConfigMap", "site-config"]["data"]["_gateway.yaml"])
    names = ["My.model", "default", entry["checkpoint"]]
    config = load_document(file, GatewayConfig)
    assert config.owners() == {name: ["My.model"] for name in names}
    assert config.models["My.model"].known_answers.prompts


def test_one_recipe_can_stay_on_an_older_vllm(namespace):
    values = {"gpu": "h200", "recipes": {"gemma-4": {"vllm": OLDER}, "llama-4": {}}}
    gemma, llama = (pod["spec"]["containers"][0] for pod in engine_pods(rendered(namespace, values).values()))
    assert [gemma["image"], llama["image"]] == [f"patchbay:{VERSION}-h200{end}" for end in (f"-vllm{OLDER}", "")]
    assert "PATCHBAY_VLLM" not in json.dumps(llama)
