"""Writes the tables in docs/reference from the JSON Schemas, the command line and the chart's values."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import typer.main
import yaml

from benchmarks.pages import with_block
from serving.cli.app import build_app

ROOT = Path(__file__).resolve().parent.parent
PAGES = ROOT / "docs" / "reference"

Row = tuple[str, str, str]

# For each table, its heading and the definition that it shows. None is the file's top level.
RECIPE_TABLES = {
    "Top level": None,
    "A layout": "Layout",
    "Known answers": "KnownAnswers",
    "A prompt": "KnownAnswer",
}
GATEWAY_TABLES = {
    "Top level": None,
    "A model": "ModelConfig",
    "A key": "KeyConfig",
    "`limits`": "Limits",
    "`timeouts`": "Timeouts",
    "`checks`": "Checks",
}


def table(columns: Row, rows: Iterable[Row]) -> str:
    lines = [columns, ("---", "---", "---"), *rows]
    return "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)


def shown(default: object) -> str:
    """A default as a user would write it, or nothing for an empty one."""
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
            "required" if name in required else shown(keys[name].get("default")),
            keys[name]["description"],
        )


def file_tables(kind: str, tables: dict[str, str | None]) -> str:
    schema = json.loads((ROOT / "configs" / "schemas" / f"{kind}.json").read_text())
    return "\n".join(
        f"### {heading}\n\n" + table(("Key", "Default", "Meaning"), key_rows(schema["$defs"][name] if name else schema))
        for heading, name in tables.items()
    )


def parameter_row(parameter: Any) -> Row:
    is_option = parameter.param_type_name == "option"
    spellings = (
        parameter.opts + parameter.secondary_opts if is_option else [parameter.metavar or parameter.name.upper()]
    )
    default = "" if is_option and parameter.is_flag else shown(parameter.default)
    variable = f" Also `{parameter.envvar}`." if parameter.envvar else ""
    name = ", ".join(f"`{spelling}`" for spelling in spellings)
    return name, "required" if parameter.required else default, parameter.help + variable


def command_sections(path: str, command: Any) -> Iterator[str]:
    children = getattr(command, "commands", {})
    if command.params or not children:
        rows = [parameter_row(parameter) for parameter in command.params]
        parameters = "\n" + table(("Argument", "Default", "Meaning"), rows) if rows else ""
        yield f"### `{path}`\n\n{command.help}\n{parameters}"
    for name, child in children.items():
        yield from command_sections(f"{path} {name}", child)


def comment_on(key: yaml.Node, lines: Sequence[str]) -> str:
    """The comment after a key, or else those above it, of which the indented ones are examples."""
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
            yield f"`{name}`", shown(yaml.safe_load(yaml.serialize(value))), comment


def chart_table() -> str:
    text = (ROOT / "helm" / "values.yaml").read_text()
    return table(("Value", "Default", "Note"), value_rows(yaml.compose(text), text.splitlines()))


def documents() -> dict[Path, str]:
    """Each page as it should be."""
    blocks = {
        "recipe-file.md": file_tables("recipe", RECIPE_TABLES),
        "gateway-file.md": file_tables("gateway", GATEWAY_TABLES),
        "commands.md": "\n".join(command_sections("patchbay", typer.main.get_command(build_app()))),
        "chart.md": chart_table(),
    }
    return {PAGES / name: with_block(PAGES / name, "make reference", block) for name, block in blocks.items()}


if __name__ == "__main__":
    for page, text in documents().items():
        page.write_text(text)
