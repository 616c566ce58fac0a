"""Records probe verdicts in scripts/fixes.json, and generates the tables in docs/patches.md from them."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.pages import markdown_table, with_blocks
from serving.catalog.pin import current_pin
from serving.environments.builder import engine_python, release_python
from serving.messages.probes import Needs
from serving.patching.series import read_series
from serving.verify.probe_list import all_probes
from serving.verify.verification import choose_pythons, run_verification

VERDICTS = Path(__file__).resolve().with_name("fixes.json")
PAGE = VERDICTS.parents[1] / "docs" / "patches.md"

PINNED = current_pin().vllm_versions()[::-1]
PATCHBAY = "Patchbay"
PATCHED = {f"{PATCHBAY}-{vllm}": vllm for vllm in PINNED}
# Unsupported releases, measured to show that the probes for bugs that upstream has fixed can detect them.
OTHER_RELEASES = {
    "0.23.0": ["vllm==0.23.0", "vllm-omni==0.23.0rc1"],
    "0.26.0": ["vllm==0.26.0"],
}
RELEASES = [*OTHER_RELEASES, *PINNED, *PATCHED]
# This release is measured only for the one bug that no other release has.
ONLY = {"0.26.0": ["online-nvfp4-rounding"]}

# By release and probe: the verdict, and the GPU if one was used.
Verdicts = dict[str, dict[str, dict[str, str]]]


def pythons_of(release: str) -> dict[Needs, Path]:
    if release in OTHER_RELEASES:
        return choose_pythons(release_python(OTHER_RELEASES[release]), omni=False)
    vllm = PATCHED.get(release, release)
    variant = "omni" if vllm == current_pin().vllm_for("omni") else "text"
    return choose_pythons(engine_python(variant, vllm=vllm, stock=release not in PATCHED), omni=False)


def record(verdicts: Verdicts, release: str, report: dict[str, Any]) -> None:
    """Store the verdicts of a `patchbay verify --json` report. A probe that it skipped keeps its last verdict."""
    if release == PATCHBAY:
        for each in (report, *report.get("older", ())):
            probes = [result for result in each["probes"] if result["needs"] != "omni"]
            record(verdicts, f"{PATCHBAY}-{each['versions']['vllm'].partition('+')[0]}", each | {"probes": probes})
        return
    column = verdicts.setdefault(release, {})
    for result in report["probes"]:
        if not result["skipped"]:
            gpu = {"gpu": report["gpu"].removeprefix("NVIDIA ").split()[0]} if result["needs"] == "gpu" else {}
            column[result["name"]] = {"verdict": result["verdict"]} | gpu
    for name in set(column) - {probe.name for probe in all_probes()}:
        del column[name]


def render(verdicts: Verdicts) -> str:
    """Return a table of patched bugs for each set of affected releases, then the probes that have no patch."""
    links = _patch_links()
    tables: dict[str, list[list[str]]] = {}
    on_gpus, fixed_upstream = [], []
    for probe in all_probes():
        stock = _releases_with_bug(verdicts, PINNED, probe.name)
        patched = _releases_with_bug(verdicts, PATCHED, probe.name)
        warning = f" **Still present in {patched}.**" if patched else ""
        if probe.name in links:
            heading = f"Found in stock {stock}" if stock else "Not yet found in a stock release"
            tables.setdefault(heading, []).append([_linked(probe.name, links[probe.name]), probe.fault + warning])
        elif probe.needs == "gpu" or stock or patched:
            on_gpus.append(f"- `{probe.name}`: {f'found in stock {stock}' if stock else 'not found'}.{warning}\n")
        else:
            fixed_upstream.append(f"`{probe.name}`")
    largest_first = sorted(tables.items(), key=lambda item: -len(item[1]))
    sections = [f"### {heading}\n\n" + markdown_table(("Probe", "Bug"), rows) for heading, rows in largest_first]
    sections += [
        "### Other probes\n",
        f"These watch for bugs that upstream has fixed: {', '.join(fixed_upstream)}.\n",
        "These have no patch of their own, and repeat a test above with real kernels:\n",
        "".join(on_gpus),
    ]
    return "\n".join(sections)


def _linked(probe: str, patches: list[str]) -> str:
    """Return the probe's name as a link to its first patch, with numbered links to any others."""
    labels = [f"`{probe}`", *range(2, len(patches) + 1)]
    return ", ".join(f"[{label}]({patch})" for label, patch in zip(labels, patches, strict=True))


def _patch_links() -> dict[str, list[str]]:
    """Map each probe's name to the paths of its patches, in the newest series that has each."""
    links: dict[str, dict[str, str]] = {}
    for upstream in current_pin().all_upstreams():
        for patch in read_series(upstream.patch_folder):
            link = f"../patches/{upstream.patch_folder.name}/{patch.name}.patch"
            for probe in patch.probes:
                links.setdefault(probe, {}).setdefault(patch.name, link)
    return {probe: list(by_patch.values()) for probe, by_patch in links.items()}


def _releases_with_bug(verdicts: Verdicts, releases: Iterable[str], probe: str) -> str:
    entries = {release: verdicts.get(release, {}).get(probe, {}) for release in releases}
    return " and ".join(
        release + (f" on {entry['gpu']}" if "gpu" in entry else "")
        for release, entry in entries.items()
        if entry.get("verdict") == "present"
    )


def page_with_table(verdicts: Verdicts) -> str:
    return with_blocks(PAGE, {"make fixes-table": render(verdicts)})


def read_verdicts() -> Verdicts:
    """Return the stored verdicts, without those of releases that are no longer pinned."""
    stored: Verdicts = json.loads(VERDICTS.read_text())
    return {release: column for release, column in stored.items() if release in RELEASES}


def write_verdicts(verdicts: Verdicts) -> None:
    VERDICTS.write_text(json.dumps(verdicts, indent=1, sort_keys=True) + "\n")
    PAGE.write_text(page_with_table(verdicts))


def main() -> None:
    releases = [*RELEASES, PATCHBAY]
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("render", help="only rewrite the table")
    measure = commands.add_parser("measure", help="run the probes on these releases, by default on all")
    measure.add_argument("releases", nargs="*", metavar="RELEASE", help=", ".join(releases))
    taken = commands.add_parser("record", help="store a `patchbay verify --json` report, as from a GPU host")
    taken.add_argument("release", choices=releases)
    taken.add_argument("report", type=Path)
    arguments = parser.parse_args()

    verdicts = read_verdicts()
    if arguments.command == "record":
        record(verdicts, arguments.release, json.loads(arguments.report.read_text()))
    if arguments.command == "measure":
        if unknown := set(arguments.releases) - set(releases):
            parser.error(f"{', '.join(sorted(unknown))} is not one of {', '.join(releases)}")
        asked = arguments.releases or releases
        for release in dict.fromkeys(each for name in asked for each in (PATCHED if name == PATCHBAY else [name])):
            print(f"Probing {release}.", flush=True)
            record(verdicts, release, run_verification(pythons_of(release), ONLY.get(release), sweep=False).to_json())
    write_verdicts(verdicts)


if __name__ == "__main__":
    main()
