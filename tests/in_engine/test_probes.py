"""The probes on real engines: no bug is present with the patches, and each patch's bug is present without them."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import pytest

from serving.catalog.pin import current_pin
from serving.environments.builder import engine_python
from serving.messages.probes import Presence
from serving.patching.series import read_series
from serving.verify.probe_list import all_probes
from serving.verify.probe_runner import run_probes_on
from testkit.terminal import patchbay

CPU_PROBES = [probe for probe in all_probes() if probe.needs != "gpu"]
PATCHES = [patch for upstream in current_pin().all_upstreams() for patch in read_series(upstream.patch_folder)]
# The omni engine also covers the older vLLM release.
PROBES = {"text": [probe for probe in CPU_PROBES if probe.needs != "omni"], "omni": CPU_PROBES}
CASES = [(variant, probe.name) for variant, probes in PROBES.items() for probe in probes]


def patched_bugs(variant):
    series = (read_series(upstream.patch_folder) for upstream in current_pin().upstreams(variant))
    return {name for patches in series for patch in patches for name in patch.probes}


def modification_times(python):
    return {path: path.lstat().st_mtime_ns for path in Path(python).parent.parent.rglob("*")}


@pytest.fixture(scope="module")
def patched(tmp_path_factory):
    """Each engine's report, from a minimal environment with VLLM_ variables that the probes must ignore."""

    @functools.cache
    def verified(variant):
        home = tmp_path_factory.mktemp("home")
        environment = {"HOME": str(home), "PATH": str(home)}
        environment |= {"VLLM_USE_FLASHINFER_MOE_FP4": "1", "VLLM_TARGET_DEVICE": "cpu"}
        command = [sys.executable, "-B", "-m", "serving.cli", "verify", "--json", "--python", engine_python(variant)]
        run = subprocess.run(command, env=environment, cwd=home, capture_output=True, text=True, check=False)
        assert run.stdout, run.stderr
        results = {each["name"]: each for each in json.loads(run.stdout)["probes"]}
        return {"status": run.returncode, "results": results, "left behind": list(home.iterdir())}

    return verified


@pytest.fixture(scope="module")
def stock(stock_python, stock_omni_python):
    before = modification_times(stock_python)
    results = {
        (variant, result.name): result
        for variant, python in (("text", stock_python), ("omni", stock_omni_python))
        for result in run_probes_on({"vllm": python, "omni": python}, PROBES[variant])
    }
    return {"results": results, "unchanged": modification_times(stock_python) == before}


@pytest.mark.parametrize(
    ("variant", "name"), [pytest.param(*case, marks=[pytest.mark.slow] * (case[0] == "omni")) for case in CASES]
)
def test_the_patched_engine_is_clean(patched, variant, name):
    result = patched(variant)["results"][name]
    assert result["verdict"] == "absent", result["detail"]


@pytest.mark.parametrize("variant", ["text", pytest.param("omni", marks=pytest.mark.slow)])
def test_verify_exits_0_and_leaves_nothing_behind(patched, variant):
    assert patched(variant)["status"] == 0
    assert patched(variant)["left behind"] == []


@pytest.mark.slow
def test_the_bf16_experts_of_qwen3_omni_stay_on_triton(patched):
    assert "BF16 experts TRITON" in patched("omni")["results"]["omni-forced-triton"]["detail"]


@pytest.mark.slow
@pytest.mark.usefixtures("patched_python", "patched_omni_python")
def test_verify_covers_each_installed_release_by_default():
    report = json.loads(patchbay("verify", "--json", "--probe", "head-prefix").stdout)
    found = [(each["versions"]["vllm"], each["probes"][0]["verdict"]) for each in (report, *report["older"])]
    assert found == [(vllm, "absent") for vllm in current_pin().vllm_versions()]


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.name)
def test_each_patch_has_a_probe_that_needs_no_gpu(patch):
    assert set(patch.probes) & {probe.name for probe in CPU_PROBES}


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "name"), CASES)
def test_stock_has_exactly_the_bugs_that_are_patched(stock, variant, name):
    result = stock["results"][variant, name]
    assert result.verdict == (Presence.PRESENT if name in patched_bugs(variant) else Presence.ABSENT), result.detail


@pytest.mark.slow
def test_probing_writes_nothing_into_the_installation(stock):
    assert stock["unchanged"]
