"""The GPU images, built on fakes of upstream's images."""

import functools
import json
import re
import shutil
import sys

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from serving.catalog.gpus import find_gpu
from serving.catalog.pin import current_pin
from serving.catalog.plan import engine_defaults, presets
from serving.patching.series import read_series
from tests.deploy import bases
from tests.deploy.images import (
    NEWEST,
    OLDER,
    PROBE,
    REGISTRY,
    VERSION,
    derive,
    in_image,
    inspect,
    kind_of,
    make_image,
    reference,
)
from tests.deploy.tools import ROOT, run

pytestmark = pytest.mark.deploy

OMNI_VLLM = current_pin().vllm_for("omni")
# Together these cover every engine and every GPU's presets.
ONE_PER_ENGINE = [("rtx5090", "text", NEWEST), ("h200", "text", OLDER), ("b200", "omni", OMNI_VLLM)]
IMAGES = [("b200", "text", NEWEST), ("h200", "text", NEWEST), *ONE_PER_ENGINE]


@pytest.fixture(scope="module")
def upstream_image(base):
    return functools.cache(functools.partial(bases.fake_upstream, base))


@pytest.fixture(scope="module")
def build(upstream_image):
    @functools.cache
    def built(gpu, variant, vllm):
        make_image(GPU=gpu, VARIANT=variant, VLLM=vllm if vllm != NEWEST else "", BASE=upstream_image(vllm))
        return reference(kind_of(gpu, variant, vllm))

    return lambda gpu, variant="text", vllm=None: built(gpu, variant, current_pin().vllm_for(variant, vllm))


def layers_of(image):
    return inspect(image)["RootFS"]["Layers"]


def environment_of(image):
    return dict(entry.split("=", 1) for entry in inspect(image)["Config"]["Env"])


@functools.cache
def packages_in(image):
    listing = in_image(image, "uv", "pip", "list", "--system", "--no-cache", "--format=json").stdout
    return {package["name"]: package["version"] for package in json.loads(listing)}


@pytest.mark.parametrize(("gpu", "variant", "vllm"), IMAGES)
def test_presets_and_labels_are_visible_to_docker(build, upstream_image, gpu, variant, vllm):
    image = build(gpu, variant, vllm)
    env, config = environment_of(image), inspect(image)["Config"]
    assert env.items() >= (engine_defaults().env | find_gpu(gpu).env).items()
    assert env.get("VLLM_USE_FLASHINFER_MOE_FP4") == {"b200": "1", "rtx5090": "1", "h200": None}[gpu]
    assert "VLLM_FLASHINFER_MOE_BACKEND" not in env
    assert (config["User"], config["Volumes"]) == ("2000:0", {"/cache": {}})
    assert config["Healthcheck"]["Test"] == ["CMD", "patchbay-healthy"]
    labels, pin = config["Labels"], current_pin()
    patches = [patch.name for upstream in pin.upstreams(variant, vllm) for patch in read_series(upstream.patch_folder)]
    assert labels["patchbay.patches"].split(",") == patches
    assert (labels["org.opencontainers.image.version"], labels["patchbay.variant"]) == (VERSION, variant)
    assert (labels["patchbay.gpu"], labels["org.opencontainers.image.base.name"]) == (gpu, upstream_image(vllm))
    packages = packages_in(image)
    assert labels["patchbay.pin.vllm"] == packages["vllm"] == vllm
    assert labels["patchbay.pin.vllm-omni"] == packages.get("vllm-omni", "")


def test_the_images_for_all_gpus_have_the_same_layers(build):
    assert layers_of(build("b200")) == layers_of(build("h200")) == layers_of(build("rtx5090"))


def test_verify_runs_as_the_images_user(build):
    """Every build runs it as root. All images have the same user, and this probe imports both vLLM and vllm-omni."""
    output = in_image(build("b200", "omni"), "patchbay", "verify", "--probe", "omni-forced-triton").stdout
    assert "absent" in output
    assert f"vllm {OMNI_VLLM}" in output


@pytest.mark.parametrize(
    ("gpu", "variant", "vllm", "recipe"),
    [*((*image, "nemotron-3") for image in IMAGES), ("b200", "omni", OMNI_VLLM, "qwen3-omni")],
)
def test_the_entrypoint_plans_the_same_launch_as_a_checkout(build, gpu, variant, vllm, recipe):
    inside = run("docker", "run", "--rm", "--network=none", build(gpu, variant, vllm), recipe, "--dry-run").stdout
    arguments = [recipe, "--gpu", gpu, "--vllm", vllm, "--host=0.0.0.0", "--dry-run"]
    no_hub = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": "/nonexistent"}
    assert inside == run(sys.executable, "-m", "serving.cli", "serve", *arguments, env=no_hub).stdout
    assert ("VLLM_FLASHINFER_MOE_BACKEND=throughput" in inside) == (recipe == "qwen3-omni")


def test_a_recipe_gets_the_installed_release_unless_it_names_another(build, tmp_path):
    def serve(image, more, *arguments):
        own = ", ".join(f"{vllm}: {{env: {{RELEASE: {vllm}}}}}" for vllm in (NEWEST, OLDER))
        (file := tmp_path / "mine.yaml").write_text(f"checkpoint: /model\ngpus: {{cpu: }}\non-vllm: {{{own}}}\n{more}")
        (config := tmp_path / "config.json").write_text("{}")
        options = [f"--volume={file}:/mine.yaml:ro", f"--volume={config}:/model/config.json:ro", "--env=PATCHBAY_VLLM="]
        return in_image(image, "patchbay", "serve", "/mine.yaml", "--gpu=cpu", *arguments, options=options, check=False)

    for image in ONE_PER_ENGINE:
        assert f"RELEASE={image[-1]}" in serve(build(*image), "", "--dry-run").output
    rejected = serve(build("b200"), f"vllm: {OLDER}")
    [line] = rejected.output.splitlines()
    assert rejected.returncode
    assert OLDER in line
    assert NEWEST in line


def test_an_older_base_gets_its_own_patches_under_the_default_tag(build, upstream_image):
    older, registry = inspect(build("h200", "text", OLDER)), f"{REGISTRY}/older-base"
    usual = f"{registry}/patchbay:{VERSION}-h200"
    try:
        assert f"has vLLM {OLDER}" in make_image(GPU="h200", BASE=upstream_image(OLDER), REGISTRY=registry).stderr
        made = inspect(usual)
        settings = {"GPU": "h200", "BASE": upstream_image(OLDER), "REGISTRY": registry}
        arguments = ["--env-file=/dev/null", "--profile=gemma-4", "build", f"--build-arg=PROBE={PROBE}", "gemma-4"]
        run("docker", "compose", *arguments, env=settings)
        composed = inspect(usual)
    finally:
        run("docker", "rmi", usual, check=False)
    assert made["RootFS"] == composed["RootFS"] == older["RootFS"]
    for label in ("patchbay.pin.vllm", "patchbay.patches"):
        assert made["Config"]["Labels"][label] == older["Config"]["Labels"][label]
    assert composed["Config"]["Labels"]["patchbay.pin.vllm"] == "shown by: patchbay verify"


@pytest.mark.parametrize("vllm", current_pin().vllm_versions())
def test_a_lock_needs_no_compiler_on_the_bare_base(gateway_image, vllm):
    """The fake upstream images come with most of a lock installed, so their builds do not show this."""
    lock = f"--volume={current_pin().lock_file('text', vllm)}:/lock.txt:ro"
    install = ["--system", "--break-system-packages", "--no-cache", "--no-deps", "--no-build", "--dry-run"]
    command = ["--entrypoint=uv", reference("gateway"), "pip", "install", *install, "--requirements=/lock.txt"]
    assert f"+ vllm=={vllm}" in run("docker", "run", "--rm", lock, *command).output


@pytest.mark.parametrize(("gpu", "variant", "vllm"), ONE_PER_ENGINE)
def test_base_packages_change_only_when_required_and_add_no_conflict(build, upstream_image, gpu, variant, vllm):
    def conflicts(image):
        output = in_image(image, "uv", "pip", "check", "--system", "--no-cache", check=False).output
        # The build leaves out opencv-python, whose module the headless build provides.
        return {
            line for line in output.splitlines() if re.match(r"The package \S+ requires `(?!opencv-python[^-])", line)
        }

    image = build(gpu, variant, vllm)
    before, after = packages_in(upstream_image(vllm)), packages_in(image)
    moved = {name for name in before if after[name] != before[name]}
    listing = (
        "import importlib.metadata as m; print(*(r for d in m.distributions() for r in d.requires or ()), sep='\\n')"
    )
    required = map(Requirement, in_image(image, "python3", "-c", listing).stdout.splitlines())
    incompatible = {
        name
        for each in required
        if (name := canonicalize_name(each.name)) in moved and before[name] not in each.specifier
    }
    assert moved == incompatible
    assert {f"{name}=={after[name]}" for name in moved} <= set(
        current_pin().lock_file(variant, vllm).read_text().split()
    )
    assert after["nvidia-nccl-cu13"] == bases.NEWER_NCCL
    assert "opencv-python" not in after
    assert conflicts(image) <= conflicts(upstream_image(vllm))


@pytest.mark.parametrize(("gpu", "variant", "vllm"), ONE_PER_ENGINE)
def test_the_gateway_runs_on_the_packages_of_the_base(build, gpu, variant, vllm):
    script = """
echo 'models: {m: {replicas: ["http://127.0.0.1:8001"]}}' > /tmp/gateway.yaml
patchbay gateway --config /tmp/gateway.yaml &
until patchbay status; do kill -0 $! || exit; sleep 1; done
"""
    assert "m: not ready" in in_image(build(gpu, variant, vllm), "sh", "-c", script).stdout


def test_plain_vllm_sees_the_presets_bytecode_and_caches_as_any_user(build):
    script = """
import importlib.util, json, os, sys
import huggingface_hub.constants as hub, triton.knobs, vllm.envs as envs
from flashinfer.jit import env as flashinfer
from torch._inductor.runtime.cache_dir_utils import cache_dir
sources = [m.__file__ for name, m in sys.modules.items() if name.split(".")[0] in ("vllm", "torch", "json")
           and os.path.isfile(getattr(m, "__dict__", {}).get("__file__") or "") and m.__file__.endswith(".py")]
caches = [hub.HF_HUB_CACHE, envs.VLLM_CACHE_ROOT, triton.knobs.cache.dir, flashinfer.FLASHINFER_CACHE_DIR, cache_dir()]
for cache in caches:
    os.makedirs(cache, exist_ok=True)
print(json.dumps({
    "fp4": envs.VLLM_USE_FLASHINFER_MOE_FP4, "jobs": envs.MAX_JOBS, "caches": list(map(str, caches)),
    "uncompiled": [file for file in sources if not os.path.exists(importlib.util.cache_from_source(file))],
}))
"""
    output = in_image(build("b200"), "python3", "-c", script, options=["--user=12345"]).stdout
    seen = json.loads(output.splitlines()[-1])
    assert (seen["fp4"], seen["jobs"], seen["uncompiled"]) == (True, presets(find_gpu("b200"))["MAX_JOBS"], [])
    assert all(cache.startswith("/cache/") for cache in seen["caches"])


@pytest.mark.parametrize(
    ("gpu", "count", "driver", "recipe", "message"),
    [
        ("NVIDIA H200, 9.0", 1, "580.95.05", "gemma-4", "NVIDIA H200"),
        ("NVIDIA B200, 10.0", 1, "570.86.15", "gemma-4", "needs 580 or later"),
        ("NVIDIA B200, 10.0", 2, "580.95.05", "glm-5.3-fp8", "needs 8 x b200"),
        ("NVIDIA B200, 10.0", 8, "580.95.05", "glm-5.3-fp8", "--shm-size"),
    ],
)
def test_an_unsuitable_host_gets_a_one_line_error(build, tmp_path, gpu, count, driver, recipe, message):
    rows = "".join(f"echo '{index}, GPU-{index}, {gpu}, 183359, {driver}'\n" for index in range(count))
    (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{rows}")
    program.chmod(0o755)
    options = [f"--volume={program}:/usr/local/bin/nvidia-smi:ro"]
    done = in_image(build("b200"), "patchbay", "serve", recipe, options=options, check=False)
    [line] = done.output.splitlines()
    assert done.returncode == 1
    assert message in line


def test_the_rtx_5090_image_names_a_driver_that_is_too_old(build, tmp_path):
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '0, GPU-0, GeForce, 12.0, 32607, 580.95.05'\n")
    program.chmod(0o755)
    options = [f"--volume={program}:/usr/local/bin/nvidia-smi:ro"]
    [line] = in_image(
        build("rtx5090"), "patchbay", "serve", "gemma-4", options=options, check=False
    ).output.splitlines()
    assert "driver is 580.95.05" in line and "needs 595" in line
    assert environment_of(build("rtx5090"))["NVIDIA_DISABLE_REQUIRE"] == "1"


def test_a_base_with_another_vllm_is_rejected(base):
    site = "$(python3 -c \"import sysconfig; print(sysconfig.get_path('purelib'))\")/vllm-0.23.0.dist-info"
    metadata = r"Metadata-Version: 2.1\nName: vllm\nVersion: 0.23.0\n"
    derive(old := f"{REGISTRY}/patchbay:old", base, f'RUN mkdir -p "{site}" && printf "{metadata}" > "{site}/METADATA"')
    done = make_image(GPU="h200", BASE=old, check=False)
    assert done.returncode
    assert f"has vLLM 0.23.0, but the patches are for {NEWEST} or {OLDER} " in done.output


@pytest.mark.parametrize(("settings", "needed"), [({"VLLM": OLDER}, OLDER), ({"VARIANT": "omni"}, OMNI_VLLM)])
def test_an_image_of_one_release_rejects_the_base_of_another(upstream_image, settings, needed):
    done = make_image(GPU="h200", BASE=upstream_image(NEWEST), check=False, **settings)
    assert done.returncode
    assert f"has vLLM {NEWEST}, but the patches are for {needed} " in done.output
    assert f"another base as BASE_{needed.replace('.', '_')}." in done.output


def test_the_build_fails_when_a_probe_finds_its_bug(upstream_image, tmp_path):
    context = tmp_path / "context"
    shutil.copytree(ROOT, context, ignore=shutil.ignore_patterns(".git", ".venv", ".*_cache", "local"), symlinks=True)
    (context / current_pin().upstreams("text")[0].patch_folder.relative_to(ROOT) / "series").write_text("")
    command = [
        "docker",
        "build",
        "--file=docker/Dockerfile",
        f"--build-arg=BASE={upstream_image(NEWEST)}",
        f"--build-arg=PROBE={PROBE}",
        "--progress=plain",
        ".",
    ]
    done = run(*command, cwd=context, check=False)
    assert done.returncode
    assert "present" in done.output
    assert "exit code: 1" in done.output


def test_the_gateway_image_has_no_engine(gateway_image):
    assert not packages_in(reference("gateway")).keys() & {"torch", "vllm", "numpy"}
    assert inspect(reference("gateway"))["Config"]["User"] == "2000:0"
