import json
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
import typer.main

from scripts import reference_tables
from scripts.pin_move import pin_docs
from serving.catalog.recipes import load_recipe, shipped_recipe_names
from serving.cli.app import build_app

ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]
MAX_PAGES = 20
MAX_WORDS = 22_500


def test_the_manual_stays_within_its_page_and_word_limits():
    assert len(MANUAL) <= MAX_PAGES
    tokens = [token for page in (ROOT / "README.md", *MANUAL) for token in page.read_text().split()]
    # Table bars and other punctuation are not words.
    assert sum(any(map(str.isalnum, token)) for token in tokens) <= MAX_WORDS


def recipe_rows():
    for recipe in map(load_recipe, shipped_recipe_names()):
        if not recipe.cpu_only:
            layouts = (recipe.gpus[gpu] for gpu in ("b200", "h200", "rtx5090"))
            cells = [" or ".join("no" if each.unsupported else str(each.count) for each in cell) for cell in layouts]
            yield f"| `{recipe.name}` | {recipe.description} | {' | '.join(cells)} |\n"


def test_the_manual_lists_the_shipped_recipes():
    rows = "".join(recipe_rows())
    assert f"|\n{rows}\n" in (ROOT / "docs/serving.md").read_text(), f"The table's rows should be:\n{rows}"


def test_the_reference_tables_are_up_to_date():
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
    text = (reference_tables.PAGES / "configuration.md").read_text()
    keys = set(keys_in(json.loads((ROOT / f"configs/schemas/{kind}.json").read_text())))
    assert keys
    assert keys <= set(re.findall(r"^\| `([\w-]+)` \|", text, re.MULTILINE))


def test_every_value_of_the_chart_is_named():
    keys = set(keys_in(json.loads((ROOT / "helm/values.schema.json").read_text())))
    # Helm adds `global` to a subchart's values, and `resources` takes Kubernetes' own keys.
    unnamed = keys - set(re.findall(r"\w+", (reference_tables.PAGES / "helm-values.md").read_text()))
    assert unnamed <= {"global", "limits", "claims"}


def test_the_cli_reference_names_every_option_under_its_command():
    text = (reference_tables.PAGES / "cli.md").read_text()
    sections = dict(re.findall(r"^## `(.+?)`\n(.*?)(?=^## |\Z)", text, re.MULTILINE | re.DOTALL))
    for path, command in reference_tables.walk_commands("patchbay", typer.main.get_command(build_app())):
        options = {spelling for each in command.params for spelling in each.opts if spelling.startswith("--")}
        assert options <= set(re.findall(r"`(--[\w-]+)`", sections[path])), path


def test_pages_named_elsewhere_in_the_repository_exist():
    command = ["git", "grep", "-ohE", r"\bdocs/[a-z/-]+\.md"]
    named = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split()
    assert {page for page in named if not (ROOT / page).exists()} == set()


def test_the_readme_links_to_every_page():
    linked = {ROOT / target for target in re.findall(r"\]\((?!https?:)([^)#]+)", PAGES[0].read_text())}
    assert set(PAGES[1:]) <= linked


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / (target or page.name)
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_package_has_the_changelogs_newest_version():
    """Image tags carry the version, so an old one would overwrite the released images."""
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    newest = re.search(r"^## (\d+\.\d+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert version.rpartition(".")[0] == newest
