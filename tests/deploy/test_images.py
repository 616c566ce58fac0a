"""The GPU images, on a stand-in for upstream's: the pinned wheel in the system's Python, as root, with no git."""

import json
import shutil
import sys

import pytest

from serving.catalog.gpus import find_gpu
from serving.catalog.pin import current_pin
from serving.catalog.plan import presets
from serving.engine.series import read_series
from tests.deploy.images import REGISTRY, STAND_IN, VERSION, derive, in_image, inspect, make_image, reference
from tests.deploy.tools import ROOT, run

pytestmark = pytest.mark.deploy

IMAGES = [("b200", "text"), ("rtx5090", "text"), ("h200", "text"), ("b200", "omni")]
NEWER_NCCL = "2.99.0"


@pytest.fixture(scope="module")
def stand_in(base):
    wheel = f"{REGISTRY}/patchbay:wheel"
    arguments = [f"--build-arg=BASE={base}", "--build-arg=VLLM_FROM=lock", "--target=upstream"]
    run("docker", "build", "--file=docker/Dockerfile", *arguments, "--tag", wheel, ".")
    # Upstream's NCCL is newer than the one that torch asks for.
    relabel = (
        "import importlib.metadata as m, re, shutil; d = m.distribution('nvidia-nccl-cu13')._path; f = d / 'METADATA'; "
        f"f.write_text(re.sub('(?m)^Version: .*', 'Version: {NEWER_NCCL}', f.read_text())); "
        f"shutil.move(d, d.with_name('nvidia_nccl_cu13-{NEWER_NCCL}.dist-info'))"
    )
    setup = f'RUN ! command -v git && rm -r /opt/patchbay/* && python3 -c "{relabel}"'
    derive(STAND_IN, wheel, setup, "ENV TORCH_CUDA_ARCH_LIST=7.5", 'ENTRYPOINT ["vllm", "serve"]')
    return STAND_IN


@pytest.fixture(scope="module")
def build(stand_in):
    built = set()

    def build(gpu, variant="text"):
        if (gpu, variant) not in built:
            make_image(GPU=gpu, VARIANT=variant, BASE=stand_in)
            built.add((gpu, variant))
        return reference(gpu + ("-omni" if variant == "omni" else ""))

    return build


def environment_of(image):
    return dict(entry.split("=", 1) for entry in inspect(image)["Config"]["Env"])


def packages_in(image):
    listing = in_image(image, "uv", "pip", "list", "--system", "--no-cache", "--format=json").stdout
    return {package["name"]: package["version"] for package in json.loads(listing)}


@pytest.mark.parametrize(("gpu", "variant"), IMAGES)
def test_presets_and_labels_are_visible_to_docker(build, gpu, variant):
    image = build(gpu, variant)
    env, config = environment_of(image), inspect(image)["Config"]
    assert env.items() >= presets(find_gpu(gpu)).items()
    assert env.get("VLLM_USE_FLASHINFER_MOE_FP4") == {"b200": "1", "rtx5090": "1", "h200": None}[gpu]
    assert "VLLM_FLASHINFER_MOE_BACKEND" not in env
    assert (config["User"], config["Volumes"]) == ("2000:0", {"/cache": {}})
    assert config["Healthcheck"]["Test"] == ["CMD", "patchbay-healthy"]
    labels, pin = config["Labels"], current_pin()
    patches = [patch.name for upstream in pin.upstreams(variant) for patch in read_series(upstream.patch_folder)]
    assert labels["patchbay.patches"].split(",") == patches
    assert (labels["org.opencontainers.image.version"], labels["patchbay.pin.vllm"]) == (VERSION, pin.vllm)
    assert (labels["patchbay.gpu"], labels["org.opencontainers.image.base.name"]) == (gpu, STAND_IN)


@pytest.mark.parametrize(("gpu", "variant"), IMAGES)
def test_verify_is_clean(build, gpu, variant):
    said = in_image(build(gpu, variant), "patchbay", "verify").stdout
    assert "absent" in said


@pytest.mark.parametrize(("gpu", "variant"), IMAGES)
def test_the_entry_point_plans_what_a_checkout_does(build, gpu, variant):
    recipe = "qwen3-omni" if variant == "omni" else "nemotron-3"
    inside = run("docker", "run", "--rm", "--network=none", build(gpu, variant), recipe, "--dry-run").stdout
    outside = run(sys.executable, "-m", "serving.cli", "serve", recipe, "--gpu", gpu, "--host=0.0.0.0", "--dry-run")
    assert inside == outside.stdout
    assert ("VLLM_FLASHINFER_MOE_BACKEND=throughput" in inside) == (variant == "omni")


def test_the_packages_of_the_base_stay_where_they_are(build, stand_in):
    before, text, omni = map(packages_in, (stand_in, build("b200"), build("b200", "omni")))
    assert before["nvidia-nccl-cu13"] == NEWER_NCCL
    assert text.items() >= before.items()
    assert {name for name in before if omni[name] != before[name]} <= {"transformers", "tokenizers"}
    assert omni["vllm-omni"] == current_pin().vllm_omni
    assert "opencv-python" not in omni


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
    said = in_image(build("b200"), "python3", "-c", script, options=["--user=12345"]).stdout
    seen = json.loads(said.splitlines()[-1])
    assert (seen["fp4"], seen["jobs"], seen["uncompiled"]) == (True, presets(find_gpu("b200"))["MAX_JOBS"], [])
    assert all(cache.startswith("/cache/") for cache in seen["caches"])


@pytest.mark.parametrize(
    ("card", "count", "driver", "recipe", "message"),
    [
        ("NVIDIA H200, 9.0", 1, "580.95.05", "gemma-4", "NVIDIA H200"),
        ("NVIDIA B200, 10.0", 1, "570.86.15", "gemma-4", "needs 580 or later"),
        ("NVIDIA B200, 10.0", 2, "580.95.05", "glm-5.3-fp8", "needs 8 x b200"),
        ("NVIDIA B200, 10.0", 8, "580.95.05", "glm-5.3-fp8", "--shm-size"),
    ],
)
def test_a_wrong_host_gets_one_line(build, tmp_path, card, count, driver, recipe, message):
    rows = "".join(f"echo '{index}, GPU-{index}, {card}, 183359, {driver}'\n" for index in range(count))
    (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{rows}")
    program.chmod(0o755)
    options = [f"--volume={program}:/usr/local/bin/nvidia-smi:ro"]
    done = in_image(build("b200"), "patchbay", "serve", recipe, options=options, check=False)
    [line] = done.output.splitlines()
    assert done.returncode == 1
    assert message in line


def test_a_base_with_another_vllm_is_refused(base):
    site = "$(python3 -c \"import sysconfig; print(sysconfig.get_path('purelib'))\")/vllm-0.23.0.dist-info"
    metadata = r"Metadata-Version: 2.1\nName: vllm\nVersion: 0.23.0\n"
    derive(old := f"{REGISTRY}/patchbay:old", base, f'RUN mkdir -p "{site}" && printf "{metadata}" > "{site}/METADATA"')
    done = make_image(GPU="h200", BASE=old, check=False)
    assert done.returncode
    assert f"has vLLM 0.23.0, but the patches are for {current_pin().vllm}" in done.output


def test_the_build_fails_when_a_fault_is_present(stand_in, tmp_path):
    context = tmp_path / "context"
    shutil.copytree(ROOT, context, ignore=shutil.ignore_patterns(".git", ".venv", ".*_cache", "local"), symlinks=True)
    (context / current_pin().upstreams("text")[0].patch_folder.relative_to(ROOT) / "series").write_text("")
    command = ["docker", "build", "--file=docker/Dockerfile", f"--build-arg=BASE={stand_in}", "--progress=plain", "."]
    done = run(*command, cwd=context, check=False)
    assert done.returncode
    assert "present" in done.output
    assert "exit code: 1" in done.output


def test_the_gateway_image_has_no_engine(cpu_images):
    assert not packages_in(reference("gateway")).keys() & {"torch", "vllm", "numpy"}
    assert inspect(reference("gateway"))["Config"]["User"] == "2000:0"
