"""Checks that each pinned release has the names that Patchbay uses, or is known to lack them."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from scripts.pin_move.defined_names import DefinedNames
from scripts.pin_move.patched_names import unresolved_names
from scripts.pin_move.used_names import used_names
from serving.catalog.pin import Variant, current_pin, release_folder
from serving.catalog.releases import MISSING_NAMES_FILE
from serving.environments.builder import engine_python
from serving.patching.series import read_series

ROOT = Path(__file__).resolve().parents[2]

_HEADER = "# Names that this release lacks, and that Patchbay uses only where it finds them.\n"


def _variant_on(vllm: str) -> Variant:
    return "omni" if vllm == current_pin().omni_vllm else "text"


def _site_packages(vllm: str, *, stock: bool = False) -> Path:
    return next(engine_python(_variant_on(vllm), vllm=vllm, stock=stock).parents[1].glob("lib/python*/site-packages"))


def patch_problems(vllm: str) -> Iterator[str]:
    series = (read_series(upstream.patch_folder) for upstream in current_pin().upstreams(_variant_on(vllm), vllm))
    files = {diff.path for patches in series for patch in patches for diff in patch.files if diff.path.endswith(".py")}
    return unresolved_names(_site_packages(vllm), _site_packages(vllm, stock=True), sorted(files))


def missing_names(vllm: str) -> dict[str, str]:
    """Return each name that the patched engine lacks, with one place that uses it."""
    has_omni, defined = _variant_on(vllm) == "omni", DefinedNames(_site_packages(vllm))
    used = {name: place for name, place in used_names(ROOT).items() if has_omni or name.split(".")[0] == "vllm"}
    missing = {name: place for name, place in used.items() if not defined.has(name)}
    return {name: place for name, place in missing.items() if name.rpartition(".")[0] not in missing}


def expected_missing_names(vllm: str) -> set[str]:
    return {
        line
        for line in (release_folder(vllm) / MISSING_NAMES_FILE).read_text().splitlines()
        if not line.startswith("#")
    }


def gained_names(listed_before: str, vllm: str) -> Iterator[str]:
    """Yield each name that the replaced release lacked and this one has, since a test for it now takes another path."""
    used = used_names(ROOT)
    for name in sorted(set(listed_before.splitlines()) & used.keys() - expected_missing_names(vllm)):
        yield f"{used[name]}: vLLM {vllm} has {name}. Check what its presence stands for, or delete the fallback"


def drop_stale_entries(vllm: str, missing: Mapping[str, str]) -> None:
    entries = sorted(expected_missing_names(vllm) & missing.keys())
    (release_folder(vllm) / MISSING_NAMES_FILE).write_text(_HEADER + "".join(f"{name}\n" for name in entries))


def name_problems(vllm: str, missing: Mapping[str, str]) -> Iterator[str]:
    known = expected_missing_names(vllm)
    yield from (f"{place}: vLLM {vllm} has no {name}" for name, place in missing.items() if name not in known)
