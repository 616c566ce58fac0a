"""What `make move` does once the pin is written. Each step yields what is left for a maintainer to fix."""

import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from xml.etree import ElementTree

from scripts import fault_table
from scripts.pin_move import names, pin_docs
from serving.catalog.pin import Variant, current_pin
from serving.catalog.recipes import Recipe
from serving.messages.probes import Presence
from serving.patching.series import read_series
from serving.verify.probe_list import all_probes
from serving.verify.probe_runner import ProbeResult
from serving.verify.verification import run_verification

ROOT = Path(__file__).resolve().parents[2]


def check_names(vllm: str) -> Iterator[str]:
    missing = names.missing_names(vllm)
    names.drop_stale_entries(vllm, missing)
    yield from names.name_problems(vllm, missing)
    yield from names.patch_problems(vllm)


def check_recipes(recipes: Iterable[Recipe]) -> Iterator[str]:
    for recipe in recipes:
        layers = [recipe, *(layout for layouts in recipe.gpus.values() for layout in layouts)]
        for vllm in sorted({vllm for layer in layers for vllm in layer.unpinned_releases()}):
            yield f"{recipe.name}: `on-vllm: {vllm}` no longer applies. Give it the new release, or delete it"


def _without_patch(probe: str) -> str:
    """A release between the two pins can have a bug that the other pin's series already fixes."""
    for upstream in current_pin().all_upstreams():
        for patch in read_series(upstream.patch_folder):
            if probe in patch.probes:
                return f"no patch in the series names it (port {upstream.patch_folder.name}/{patch.name}.patch)"
    return "no patch in the series names it"


def probe_problems(
    stock: Iterable[ProbeResult], patched: Iterable[ProbeResult], named: Collection[str]
) -> Iterator[str]:
    """Yield each violation: stock vLLM must have exactly the bugs in `named`, and patched vLLM none."""
    for before, after in zip(stock, patched, strict=True):
        if after.skipped:
            continue
        if after.verdict == Presence.PRESENT:
            state = "its patch does not fix it" if after.name in named else _without_patch(after.name)
            yield f"{after.name} finds its bug, and {state}: {after.detail}"
        elif after.verdict != Presence.ABSENT:
            yield f"{after.name} gives no verdict when patched: {after.detail}"
        elif before.verdict not in (Presence.PRESENT, Presence.ABSENT):
            yield f"{before.name} gives no verdict on stock: {before.detail}"
        elif before.verdict == Presence.ABSENT and before.name in named:
            yield f"{before.name} finds no bug on stock. Drop its patch, or take it out of the patch's `Probe:`"


def check_probes(variant: Variant, vllm: str) -> Iterator[str]:
    """Probe stock and patched vLLM, and record the verdicts for the docs."""
    only = [probe.name for probe in all_probes() if probe.needs != "gpu"]
    columns = (vllm, f"{fault_table.PATCHBAY}-{vllm}")
    stock, patched = verifications = [
        run_verification(fault_table.pythons_of(column), only, sweep=False) for column in columns
    ]
    verdicts = fault_table.read_verdicts()
    for column, verification in zip(columns, verifications, strict=True):
        fault_table.record(verdicts, column, verification.to_json())
    fault_table.write_verdicts(verdicts)
    series = (read_series(upstream.patch_folder) for upstream in current_pin().upstreams(variant))
    named = {name for patches in series for patch in patches for name in patch.probes}
    yield from probe_problems(stock.probes, patched.probes, named)


def regenerate() -> Iterator[str]:
    for path, text in pin_docs.documents().items():
        path.write_text(text)
    if subprocess.run(["make", "--silent", "generate-deploy", "reference"], cwd=ROOT, check=False).returncode:
        yield "`make generate-deploy reference` fails"


def run_tests() -> Iterator[str]:
    """Run the tests marked `move`: every recipe's flags, variables and dry load, and the demo against float32."""
    with tempfile.NamedTemporaryFile(suffix=".xml") as results:
        command = [sys.executable, "-m", "pytest", "-m", "move", "--quiet", "--tb=short", f"--junitxml={results.name}"]
        status = subprocess.run(command, cwd=ROOT, check=False).returncode
        cases = ElementTree.parse(results.name).iter("testcase") if status == 1 else ()
        failed = [(case, failure) for case in cases for failure in case if failure.tag in ("failure", "error")]
    for case, failure in failed:
        yield f"{case.get('classname')}::{case.get('name')}: {failure.get('message', '').splitlines()[0][:200]}"
    if status and not failed:
        yield f"`pytest -m move` exits with status {status}"
