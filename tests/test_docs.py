import re
from pathlib import Path

import pytest

from benchmarks.hopper import report
from serving.catalog.recipes import load_recipe, shipped_recipe_names

ROOT = Path(__file__).parents[1]


def recipe_rows():
    for recipe in map(load_recipe, shipped_recipe_names()):
        if not recipe.cpu_only:
            layouts = (recipe.gpus[gpu] for gpu in ("b200", "h200", "rtx5090"))
            cells = [" or ".join("no" if each.unsupported else str(each.count) for each in cell) for cell in layouts]
            yield f"| `{recipe.name}` | {recipe.description} | {' | '.join(cells)} |\n"


def test_the_readme_lists_the_recipes_as_they_are():
    rows = "".join(recipe_rows())
    assert f"|\n{rows}\n" in (ROOT / "README.md").read_text(), f"The table's rows should be:\n{rows}"


def test_the_performance_page_and_its_plot_show_the_records():
    stale = [path.name for path, text in report.documents().items() if path.read_text() != text]
    assert not stale, "Run python -m benchmarks.hopper.report"


def test_the_readme_gives_the_recorded_speed():
    layers, engines = report.records()
    readme = (ROOT / "README.md").read_text()
    for model in {row["model"] for row in engines}:
        one, *others = report.ratios(engines, model)
        assert f"| {one:.2f} times the speed on one stream, {min(others):.2f} to {max(others):.2f} on" in readme
    assert f"| {report.mean_speedup(layers['experts']['cells']):.2f} times the faster" in readme


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / (target or page.name)
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
