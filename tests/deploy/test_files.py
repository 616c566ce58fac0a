"""Checks of the deployment files and scripts that need neither Docker nor Helm."""

import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from serving.catalog.pin import current_pin
from serving.catalog.plan import engine_defaults
from serving.gateway.fleet.metrics import Metrics
from tests.deploy.images import NEWEST, OLDER, VERSION
from tests.deploy.tools import ROOT, run


def test_generated_blocks_equal_the_configs():
    assert "up to date" in run(sys.executable, "scripts/generate_deploy.py", "--check").stdout


def test_a_stale_block_is_noticed_and_rewritten(tmp_path):
    for folder in ("scripts", "docker", "helm"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("local"))
    for file in ("pyproject.toml", "compose.yaml", ".env.example"):
        shutil.copy(ROOT / file, tmp_path)
    right = (dockerfile := tmp_path / "docker/Dockerfile").read_text()
    dockerfile.write_text(right.replace('MOE_FP4="1"', 'MOE_FP4="0"'))
    generate = [sys.executable, tmp_path / "scripts/generate_deploy.py"]
    assert "docker/Dockerfile" in run(*generate, "--check", check=False).stderr
    run(*generate)
    assert dockerfile.read_text() == right


def test_generating_follows_a_new_pin_and_a_recipe_on_an_older_vllm(tmp_path):
    for folder in ("scripts", "docker", "helm", "configs", "serving"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("local", "__pycache__"))
    for file in ("pyproject.toml", "compose.yaml", ".env.example"):
        shutil.copy(ROOT / file, tmp_path)
    engine = tmp_path / "configs/engine"
    pin = yaml.safe_load((engine / "pin.yaml").read_text())
    moved = pin | {"vllm": "9.9.9", "omni-vllm": NEWEST}
    (engine / "pin.yaml").write_text(yaml.safe_dump(moved))
    (engine / "vllm-9.9.9").mkdir()
    (engine / "vllm-9.9.9/release.yaml").write_text("base-image: mirror/next\ncuda: [13, 2]\nenv: {ONLY_NEXT: 1}\n")
    (tmp_path / "configs/recipes/kept.yaml").write_text(f"checkpoint: a/b\nvllm: {NEWEST}\ngpus: {{h200: }}\n")
    run(sys.executable, tmp_path / "scripts/generate_deploy.py", env={"PYTHONPATH": str(tmp_path)})

    dockerfile = (tmp_path / "docker/Dockerfile").read_text()
    assert "FROM ${BASE:-mirror/next} AS text-vllm9.9.9\n" in dockerfile
    assert "FROM text-vllm9.9.9 AS text-vllm\n" in dockerfile
    assert "ONLY_NEXT" not in dockerfile
    images, services, catalog = (
        yaml.safe_load((tmp_path / file).read_text())
        for file in ("docker/engines.yaml", "compose.yaml", "helm/files/catalog.yaml")
    )
    assert images["services"][f"H100-vllm{NEWEST}"]["image"].endswith(f"-h200-vllm{NEWEST}")
    assert services["services"]["kept"]["extends"]["service"].endswith(f":-{NEWEST}}}}}")
    assert (catalog["vllm"]["text"][:2], catalog["recipes"]["kept"]["vllm"]) == (["9.9.9", NEWEST], NEWEST)


def test_only_generated_blocks_contain_a_vllm_version():
    files = [ROOT / "compose.yaml", ROOT / ".env.example", *ROOT.glob("docker/*"), *ROOT.glob("helm/**/*")]
    for file in filter(Path.is_file, files):
        by_hand = re.sub(r"# BEGIN .*?# END ", "", file.read_text(), flags=re.DOTALL)
        assert not [upstream for upstream in current_pin().all_upstreams() if upstream.version in by_hand], file


def test_grace_periods_cover_the_engines_drain_timeout():
    drain = engine_defaults().options["shutdown-timeout"]
    assert yaml.safe_load((ROOT / "helm/values.yaml").read_text())["drainSeconds"] == drain
    for file in ("compose.yaml", "docker/engines.yaml"):
        assert int(re.search(r"stop_grace_period: (\d+)s", (ROOT / file).read_text())[1]) > drain


def test_compose_and_the_chart_start_the_same_valkey():
    image = yaml.safe_load((ROOT / "helm/values.yaml").read_text())["store"]["valkey"]["image"]
    assert f"${{VALKEY_IMAGE:-{image}}}" in (ROOT / "compose.yaml").read_text()


def test_the_example_env_file_sets_only_what_compose_reads():
    read = re.findall(r"\$\{(\w+)", (ROOT / "compose.yaml").read_text() + (ROOT / "docker/engines.yaml").read_text())
    offered = re.findall(r"^#(\w+)=", (ROOT / ".env.example").read_text(), re.MULTILINE)
    assert set(offered) - set(read) == {"COMPOSE_PROFILES"}


async def test_the_dashboard_queries_only_metrics_that_the_gateway_has():
    page = await Metrics().render([], config_valid=True, detailed=True)
    exposed = re.findall(r"^# TYPE (\w+)", page.decode(), re.MULTILINE)
    panels = json.loads((ROOT / "helm/files/dashboard.json").read_text())["panels"]
    queries = " ".join(target["expr"] for panel in panels for target in panel["targets"])
    queried = {name.removesuffix("_bucket") for name in re.findall(r"patchbay_\w+", queries)}
    assert len(queried) > 5
    assert queried <= set(exposed)


@pytest.fixture
def images_script(tmp_path):
    """Runs the script behind `make image` and `make push`, with a docker that records its arguments."""
    (docker := tmp_path / "docker").write_text('#!/bin/sh\necho "docker $*"\ncase "$*" in *"$FAIL"*) exit 1; esac\n')
    docker.chmod(0o755)
    unset = dict.fromkeys(["GPU", "VARIANT", "VLLM", "REGISTRY"], "") | {"PATH": str(tmp_path), "FAIL": "nothing fails"}
    return lambda action, **settings: run(
        sys.executable, "scripts/images.py", action, env=unset | settings, check=False
    )


def test_push_publishes_a_versioned_tag_for_every_image(images_script):
    pushed = re.findall(r"docker push (\S+)", images_script("push", REGISTRY="example.com:5000/team/").stdout)
    kinds = ["gateway", "cpu", "b200", "b200-omni", "h200", "h200-omni", "rtx5090", "rtx5090-omni"]
    kinds += [f"{gpu}-vllm{OLDER}" for gpu in ("b200", "h200", "rtx5090")]
    assert set(pushed) >= {f"example.com:5000/team/patchbay:{VERSION}-{kind}" for kind in kinds}


@pytest.mark.parametrize(("vllm", "kind"), [(OLDER, f"h200-vllm{OLDER}"), (f"v{NEWEST}", "h200")])
def test_push_publishes_the_image_of_one_release_with_the_gateway(images_script, vllm, kind):
    output = images_script("push", REGISTRY="example.com", GPU="h200", VLLM=vllm).stdout
    assert re.findall(rf"docker push \S+:{VERSION}-(\S+)", output) == ["gateway", kind]
    assert f"VLLM_VERSION={vllm.removeprefix('v')} " in output


def test_a_release_takes_its_own_base_before_the_common_one(images_script):
    settings = {"GPU": "h200", "BASE": "any", f"BASE_{OLDER.replace('.', '_')}": "old"}
    for vllm, base in {OLDER: "old", NEWEST: "any"}.items():
        assert f"=BASE={base} " in images_script("build", VLLM=vllm, **settings).stdout


def test_nothing_is_pushed_when_a_build_fails(images_script):
    done = images_script("push", REGISTRY="example.com", GPU="RTX 5090", FAIL="GPU=rtx5090")
    assert done.returncode == 1
    assert "docker push" not in done.stdout


@pytest.mark.parametrize(
    ("action", "settings", "message"),
    [
        ("build", {}, "make image GPU="),
        ("build", {"GPU": "b20"}, "Did you mean 'b200'?"),
        ("build", {"GPU": "b200", "VARIANT": "audio"}, "VARIANT is text or omni"),
        ("build", {"GPU": "b200", "VLLM": "0.1.0"}, f"runs on vLLM {NEWEST} or {OLDER}"),
        ("push", {}, "make push REGISTRY="),
        ("push", {"REGISTRY": "https://example.com"}, "REGISTRY is a host and a path"),
    ],
)
def test_bad_settings_are_named(images_script, action, settings, message):
    done = images_script(action, **settings)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_containers_that_start_together_get_one_engine_key(tmp_path):
    script = (ROOT / "docker/with-engine-key").read_text().replace("/var/lib/engine-key", str(tmp_path))
    with ThreadPoolExecutor(6) as pool:
        [key] = set(pool.map(lambda _: run("sh", "-c", script, "sh", "KEY", "printenv", "KEY").stdout, range(6)))
    assert re.fullmatch(r"[0-9a-f]{64}\n", key)
