"""`patchbay eval`."""

import dataclasses
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from serving.cli.options import JsonOption
from serving.errors import CouldNotTellError, UsageError

if TYPE_CHECKING:
    from serving.evaluation.checks import CheckResult, EvalTarget


def _eval_target(recipe_name: str | None, url: str, model: str | None, reference_file: Path | None) -> "EvalTarget":
    from serving.catalog.recipes import load_recipe
    from serving.catalog.references import load_reference
    from serving.evaluation.checks import EvalTarget
    from serving.evaluation.server import Server, address_of
    from serving.gateway.config.keys import cli_api_key

    recipe = load_recipe(recipe_name) if recipe_name else None
    path = reference_file or (recipe and recipe.reference)
    reference = load_reference(path) if path else None
    server = Server(
        address_of(url), cli_api_key(os.environ), chat_fields=recipe.known_answers.request if recipe else {}
    )
    has_draft = recipe is not None and "speculative-config" in recipe.options
    return EvalTarget(server.with_model(model, recipe.name if recipe else None), reference, has_draft)


def evaluate(
    recipe: Annotated[str | None, typer.Argument(help="A recipe, for its model's name and its reference.")] = None,
    url: Annotated[
        str, typer.Option(envvar="PATCHBAY_URL", help="A gateway or vLLM server.")
    ] = "http://127.0.0.1:8000",
    model: Annotated[str | None, typer.Option(help="Default: the recipe's, or the server's only one.")] = None,
    reference: Annotated[Path | None, typer.Option(help="From `patchbay reference`. Default: the recipe's.")] = None,
    task: Annotated[list[str] | None, typer.Option(help="Also run this lm-eval task, such as gsm8k.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Samples for each task. Default: all.")] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="Per task answer, including reasoning. Default: up to 32768.")
    ] = None,
    html: Annotated[Path | None, typer.Option(dir_okay=False, help="Also write an HTML report with plots.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Check a running server's outputs. Exit 0: pass, 1: fail, 3: unknown. Takes a key as `status` does."""
    from serving.evaluation import runner
    from serving.evaluation.html_report import render_html
    from serving.evaluation.render import result_lines, score_lines, verdict_lines
    from serving.evaluation.tasks import run_tasks

    def echo_lines(*lines: object) -> None:
        for line in () if as_json else lines:
            typer.echo(line)

    def show(name: str, result: "CheckResult") -> None:
        echo_lines(*result_lines(name, result))

    if html and not os.access(html.parent, os.W_OK):
        raise UsageError(f"Cannot write {html}: {html.parent} is not a writable folder.")
    try:
        evaluation = runner.evaluate(_eval_target(recipe, url, model, reference), show)
    except CouldNotTellError as error:
        if as_json:
            typer.echo(json.dumps(runner.error_json(error), indent=2))
        raise
    fields, scores = {}, []
    if task:
        echo_lines(f"Running {', '.join(task)} with lm-eval.")
        try:
            scores = run_tasks(evaluation.target.server, task, limit, max_tokens)
        except CouldNotTellError as error:
            evaluation = evaluation.with_unknown("tasks", error)
            show("tasks", evaluation.results["tasks"])
        else:
            echo_lines(*score_lines(scores))
            fields["scores"] = [dataclasses.asdict(score) for score in scores]
    echo_lines(*verdict_lines(evaluation))
    if as_json:
        typer.echo(json.dumps(evaluation.as_json() | fields, indent=2))
    if html:
        html.write_text(render_html(evaluation, scores), encoding="utf-8")
    raise typer.Exit(runner.EXIT_CODES[evaluation.verdict])


def register(app: typer.Typer) -> None:
    app.command("eval")(evaluate)
