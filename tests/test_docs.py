import json
import re
from pathlib import Path

import pytest

from scripts import reference_tables
from scripts.pin_move import pin_docs
from serving.catalog.recipes import load_recipe, shipped_recipe_names

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def recipe_rows():
    for recipe in map(load_recipe, shipped_recipe_names()):
        if not recipe.cpu_only:
            layouts = (recipe.gpus[gpu] for gpu in ("b200", "h200", "rtx5090"))
            cells = [" or ".join("no" if each.unsupported else str(each.count) for each in cell) for cell in layouts]
            yield f"| `{recipe.name}` | {recipe.description} | {' | '.join(cells)} |\n"


def test_the_readme_lists_the_recipes_as_they_are():
    rows = "".join(recipe_rows())
    assert f"|\n{rows}\n" in (ROOT / "README.md").read_text(), f"The table's rows should be:\n{rows}"


def test_the_reference_tables_are_what_their_sources_give():
    stale = [path.name for path, text in reference_tables.documents().items() if path.read_text() != text]
    assert not stale, "Run make reference"


def test_the_manual_states_the_current_pins():
    stale = [path.name for path, text in pin_docs.documents().items() if path.read_text() != text]
    assert not stale, "Run make move"


def keys_in(schema):
    if isinstance(schema, dict):
        yield from schema.get("properties", ())
        for child in schema.values():
            yield from keys_in(child)


@pytest.mark.parametrize("kind", ["recipe", "gateway", "keys"])
def test_every_key_of_a_file_has_a_row(kind):
    # The gateway's page sends the reader to the recipe's for known answers.
    pages = ["recipe-file.md"] + ["gateway-file.md"] * (kind != "recipe")
    text = "".join((reference_tables.PAGES / page).read_text() for page in pages)
    keys = set(keys_in(json.loads((ROOT / f"configs/schemas/{kind}.json").read_text())))
    assert keys
    assert keys <= set(re.findall(r"^\| `([\w-]+)` \|", text, re.MULTILINE))


def test_every_value_of_the_chart_is_named():
    keys = set(keys_in(json.loads((ROOT / "helm/values.schema.json").read_text())))
    # Helm adds `global` to a subchart's values, and `resources` takes Kubernetes' own keys.
    unnamed = keys - set(re.findall(r"\w+", (reference_tables.PAGES / "chart.md").read_text()))
    assert unnamed <= {"global", "limits", "claims"}


def test_the_readme_leads_to_every_page():
    linked = {ROOT / target for target in re.findall(r"\]\((?!https?:)([^)#]+)", PAGES[0].read_text())}
    assert set(PAGES[1:]) <= linked


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / (target or page.name)
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
