"""Keeps the measured verdicts in docs/fixes.json, and generates the table in docs/fixes.md from them."""

import argparse
import json
from pathlib import Path
from typing import Any

from benchmarks.pages import with_block
from serving.catalog.pin import current_pin
from serving.environments.builder import engine_python, release_python
from serving.messages.probes import Needs
from serving.patching.series import read_series
from serving.verify.probe_list import Probe, all_probes
from serving.verify.verification import choose_pythons, run_verification

DOCS = Path(__file__).resolve().parent.parent / "docs"
PAGE, VERDICTS = DOCS / "fixes.md", DOCS / "fixes.json"

PINNED = current_pin().vllm_versions()[::-1]
PATCHBAY = "Patchbay"
PATCHED = {f"{PATCHBAY}-{vllm}": vllm for vllm in PINNED}
OTHER_RELEASES = {
    "0.23.0": ["vllm==0.23.0", "vllm-omni==0.23.0rc1"],
    "0.26.0": ["vllm==0.26.0"],
}
COLUMNS = ["0.23.0", *(column for patched, stock in PATCHED.items() for column in (stock, patched))]
# A release without a column is measured only for the fault that no other has.
ONLY = {"0.26.0": ["online-nvfp4-rounding"]}

_WORDS = {"absent": "absent", "present": "**present**", "not-applicable": "n/a", "could-not-run": "could not run"}

# By release and probe: the verdict, and the GPU if one was used.
Verdicts = dict[str, dict[str, dict[str, str]]]


def pythons_of(release: str) -> dict[Needs, Path]:
    if release in OTHER_RELEASES:
        return choose_pythons(release_python(OTHER_RELEASES[release]), omni=False)
    vllm = PATCHED.get(release, release)
    variant = "omni" if vllm == current_pin().vllm_for("omni") else "text"
    return choose_pythons(engine_python(variant, vllm=vllm, stock=release not in PATCHED), omni=False)


def record(verdicts: Verdicts, release: str, report: dict[str, Any]) -> None:
    """Take over a `patchbay verify --json` report. A probe that it skipped keeps its last verdict."""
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
    # The link is to the newest series that has the patch.
    patches: dict[tuple[str, str], str] = {}
    for upstream in current_pin().all_upstreams():
        for patch in read_series(upstream.patch_folder):
            for name in patch.probes:
                patches.setdefault((name, patch.name), upstream.patch_folder.name)
    headings = [column.replace("-", " on ") for column in COLUMNS]
    rows = [["Probe", "Fault", *headings, "Patch"], ["---"] * (len(COLUMNS) + 3)]
    for probe in all_probes():
        links = [
            f"[{patch}](../patches/{folder}/{patch}.patch)"
            for (name, patch), folder in patches.items()
            if name == probe.name
        ]
        cells = [_cell(verdicts.get(release, {}).get(probe.name)) for release in COLUMNS]
        rows.append([f"`{probe.name}`", probe.fault, *cells, ", ".join(links) or _in_place_of_a_patch(verdicts, probe)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _cell(entry: dict[str, str] | None) -> str:
    if entry is None:
        return "not run"
    return _WORDS[entry["verdict"]] + (f" on {entry['gpu']}" if "gpu" in entry else "")


def _in_place_of_a_patch(verdicts: Verdicts, probe: Probe) -> str:
    if probe.needs == "gpu":
        return "listed with the same fault's CPU probe"
    found = [release for release in ONLY if verdicts.get(release, {}).get(probe.name, {}).get("verdict") == "present"]
    return "fixed upstream" + (f" (present in {', '.join(found)})" if found else "")


def page_with_table(verdicts: Verdicts) -> str:
    return with_block(PAGE, "make fixes-table", render(verdicts))


def read_verdicts() -> Verdicts:
    """Without those of releases that are no longer pinned."""
    stored: Verdicts = json.loads(VERDICTS.read_text())
    return {release: column for release, column in stored.items() if release in (*COLUMNS, *ONLY)}


def write_verdicts(verdicts: Verdicts) -> None:
    VERDICTS.write_text(json.dumps(verdicts, indent=1, sort_keys=True) + "\n")
    PAGE.write_text(page_with_table(verdicts))


def main() -> None:
    releases = [*OTHER_RELEASES, *PINNED, *PATCHED, PATCHBAY]
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("render", help="only rewrite the table")
    measure = commands.add_parser("measure", help="run the probes on these releases, by default on all")
    measure.add_argument("releases", nargs="*", metavar="RELEASE", help=", ".join(releases))
    taken = commands.add_parser("record", help="take over a `patchbay verify --json` report, as from a GPU host")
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
