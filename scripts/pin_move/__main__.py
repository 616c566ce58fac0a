"""`make move`: rebases the series, checks the new pin, regenerates files, and lists what is left. Safe to run again."""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import yaml

from serving.catalog.pin import Variant, current_pin, pin_file, release_folder
from serving.catalog.recipes import load_recipe, shipped_recipe_names
from serving.catalog.releases import MISSING_NAMES_FILE, RELEASE_FILE
from serving.errors import PatchbayError

ROOT = Path(__file__).resolve().parents[2]


def rebase(vllm: str, omni: str | None) -> None:
    """Run the rebase, and exit unless it wrote the pin. A lost patch does not stop the move: the probes report it."""
    command = [sys.executable, "-m", "serving.cli", "patches", "rebase", f"--vllm={vllm}"]
    status = subprocess.run([*command, *[f"--vllm-omni={omni}"] * bool(omni)], check=False).returncode
    pin = current_pin()
    if ((pin.omni_vllm, pin.vllm_omni) if omni else (pin.vllm, None)) != (vllm, omni):
        sys.exit(status or 1)


def problems(variant: Variant, vllm: str) -> Iterator[str]:
    # Imported after the rebase, because its imports read the pin.
    from scripts.pin_move import checks

    steps = {
        "Names": checks.check_names(vllm),
        "Recipes": checks.check_recipes(map(load_recipe, shipped_recipe_names())),
        "Probes": checks.check_probes(variant, vllm),
        "Generated files": checks.regenerate(),
        "Tests": checks.run_tests(),
    }
    for title, step in steps.items():
        print(f"\n== {title}", flush=True)
        try:
            yield from (f"{title}: {problem}" for problem in step)
        except PatchbayError as error:
            yield f"{title}: {error}"


def committed(path: Path) -> str:
    return subprocess.check_output(["git", "show", f"HEAD:{path.relative_to(ROOT)}"], cwd=ROOT, text=True)


def manual_steps(variant: Variant, vllm: str) -> Iterator[str]:
    from scripts.pin_move.names import gained_names
    from scripts.pin_move.pin_docs import mentions

    previous = yaml.safe_load(committed(pin_file()))
    for release in sorted(set(previous.values()) - set(current_pin().model_dump().values())):
        yield from (f"Check what is said of {release} in {lines}" for lines in mentions(release))
    if (replaced := previous["omni-vllm" if variant == "omni" else "vllm"]) != vllm:
        yield from gained_names(committed(release_folder(replaced) / MISSING_NAMES_FILE), vllm)
        settings = (release_folder(vllm) / RELEASE_FILE).relative_to(ROOT)
        yield f"{settings} is a copy of {replaced}'s. Check its CUDA version and its settings"
        yield f"Check that each `verified:` of the {variant} recipes still holds"
    yield "Give the changelog the release's dropped options and changed defaults, and review the recipes against them"
    yield "Run `.ci/run`, and on a Hopper GPU `make test-gpu sweep bench-gpu bench-starts`"


def main() -> None:
    parser = argparse.ArgumentParser(prog="make move", usage="make move VLLM=VERSION [OMNI=VERSION]")
    parser.add_argument("vllm", metavar="VLLM")
    parser.add_argument("--omni", type=lambda text: text.removeprefix("v") or None)
    arguments = parser.parse_args()
    vllm = arguments.vllm.removeprefix("v")
    rebase(vllm, arguments.omni)
    variant: Variant = "omni" if arguments.omni else "text"
    left = list(problems(variant, vllm))
    print(f"\n== Left to do for vLLM {vllm}")
    print("".join(f"FIX     {problem}\n" for problem in left), end="")
    print("".join(f"REVIEW  {step}\n" for step in manual_steps(variant, vllm)), end="")
    sys.exit(1 if left else 0)


if __name__ == "__main__":
    main()
