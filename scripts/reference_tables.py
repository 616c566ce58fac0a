"""Writes the tables in docs/reference from the JSON Schemas, the command line and the chart's values."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

import typer.main
import yaml

from benchmarks.pages import markdown_table, with_blocks
from serving.cli.app import build_app

ROOT = Path(__file__).resolve().parent.parent
PAGES = ROOT / "docs" / "reference"

Row = tuple[str, str, str]

# Maps each table's heading to its JSON Schema definition. None is the file's top level.
RECIPE_TABLES = {
    "Recipe": None,
    "Layout": "Layout",
    "Known answers": "KnownAnswers",
    "Prompt": "KnownAnswer",
}
GATEWAY_TABLES = {
    "Gateway": None,
    "Model": "ModelConfig",
    "API key": "KeyConfig",
    "`limits`": "Limits",
    "`timeouts`": "Timeouts",
    "`checks`": "Checks",
}


def format_default(default: object) -> str:
    """Return the default as a user would write it, or an empty string if it is empty."""
    if default in (None, "", [], {}):
        return ""
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


def key_rows(definition: dict[str, Any]) -> Iterator[Row]:
    required, keys = definition.get("required", ()), definition["properties"]
    for name in sorted(keys, key=lambda name: name not in required):
        if "description" not in keys[name]:
            raise SystemExit(f"Give the field '{name}' of {definition['title']} a description.")
        yield (
            f"`{name}`",
            "required" if name in required else format_default(keys[name].get("default")),
            keys[name]["description"],
        )


def file_tables(kind: str, tables: dict[str, str | None]) -> str:
    """Return a table for each definition. Keys that repeat an earlier table's row are only named."""
    schema = json.loads((ROOT / "configs" / "schemas" / f"{kind}.json").read_text())
    sections: list[str] = []
    earlier: set[Row] = set()
    for heading, name in tables.items():
        rows = list(key_rows(schema["$defs"][name] if name else schema))
        repeated = ", ".join(row[0] for row in rows if row in earlier)
        sections.append(f"### {heading}\n")
        if repeated:
            sections.append(f"This also takes {repeated}, which add to those above.\n")
        sections.append(markdown_table(("Key", "Default", "Meaning"), (row for row in rows if row not in earlier)))
        earlier.update(rows)
    return "\n".join(sections)


def parameter_row(parameter: Any) -> tuple[str, str]:
    """Return the parameter's spellings, and its help with its default and environment variable."""
    is_option = parameter.param_type_name == "option"
    spellings = (
        parameter.opts + parameter.secondary_opts if is_option else [parameter.metavar or parameter.name.upper()]
    )
    sentences = [parameter.help]
    if is_option and parameter.required:
        sentences.append("Required.")
    elif not (is_option and parameter.is_flag) and (default := format_default(parameter.default)):
        sentences.append(f"Default: {default}.")
    if parameter.envvar:
        sentences.append(f"Also `{parameter.envvar}`.")
    return " / ".join(f"`{spelling}`" for spelling in spellings), " ".join(sentences)


def walk_commands(path: str, command: Any) -> Iterator[tuple[str, Any]]:
    children = getattr(command, "commands", {})
    if command.params or not children:
        yield path, command
    for name, child in children.items():
        yield from walk_commands(f"{path} {name}", child)


def command_sections() -> str:
    """Return a section for each command, after one table of the arguments that several commands share."""
    commands = dict(walk_commands("patchbay", typer.main.get_command(build_app())))
    rows = {path: [parameter_row(parameter) for parameter in command.params] for path, command in commands.items()}
    # If one spelling has several meanings, only the most common one is shared.
    shared: dict[str, str] = {}
    for (name, meaning), count in Counter(row for each in rows.values() for row in each).most_common():
        if count > 1 and name.startswith("`--"):
            shared.setdefault(name, meaning)
    sections = [
        "## Shared options\n",
        markdown_table(("Option", "Meaning"), sorted(shared.items(), key=lambda row: row[0].strip("`"))),
    ]
    for path, command in commands.items():
        sections += [f"## `{path}`\n", f"{command.help}\n"]
        items = [f"- {name}: {meaning}\n" for name, meaning in rows[path] if shared.get(name) != meaning]
        if names := [name for name, meaning in rows[path] if shared.get(name) == meaning]:
            items.append(f"- Shared: {', '.join(names)}\n")
        if items:
            sections.append("".join(items))
    return "\n".join(sections)


def comment_on(key: yaml.Node, lines: Sequence[str]) -> str:
    """Return the comment after a key, or else the comments above it. Indented comment lines are examples."""
    if trailing := lines[key.start_mark.line].partition(" # ")[2]:
        return trailing
    above = takewhile(lambda line: line.lstrip().startswith("#"), reversed(lines[: key.start_mark.line]))
    texts = [line.lstrip().removeprefix("# ") for line in above][::-1]
    return " ".join(f"`{text.strip()}`" if text.startswith(" ") else text for text in texts)


def value_rows(mapping: Any, lines: Sequence[str], prefix: str = "") -> Iterator[Row]:
    for key, value in mapping.value:
        # A comment on a one-line mapping is about the whole of it.
        name, comment = prefix + key.value, "" if mapping.flow_style else comment_on(key, lines)
        if isinstance(value, yaml.MappingNode) and value.value:
            if comment:
                yield f"`{name}`", "", comment
            yield from value_rows(value, lines, f"{name}.")
        else:
            yield f"`{name}`", format_default(yaml.safe_load(yaml.serialize(value))), comment


def chart_table() -> str:
    """Return the table of values. Adjacent siblings with no default and no comment share a row."""
    text = (ROOT / "helm" / "values.yaml").read_text()
    rows: list[Row] = []
    values = value_rows(yaml.compose(text), text.splitlines())
    for (_, default, note), group in groupby(values, key=lambda row: (row[0].rpartition(".")[0], *row[1:])):
        names = [row[0] for row in group]
        rows += [(name, default, note) for name in (names if default or note else [", ".join(names)])]
    return markdown_table(("Value", "Default", "Note"), rows)


def documents() -> dict[Path, str]:
    """Return the up-to-date text of each page."""
    pages = {
        "configuration.md": {
            "make reference, recipe": file_tables("recipe", RECIPE_TABLES),
            "make reference, gateway": file_tables("gateway", GATEWAY_TABLES),
        },
        "cli.md": {"make reference": command_sections()},
        "helm-values.md": {"make reference": chart_table()},
    }
    return {PAGES / name: with_blocks(PAGES / name, blocks) for name, blocks in pages.items()}


if __name__ == "__main__":
    for page, text in documents().items():
        page.write_text(text)
