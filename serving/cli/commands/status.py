"""`patchbay status`."""

import json
from typing import Any

import typer

from serving.cli.options import GatewayUrlOption, JsonOption

_COLOURS = {"serving": "green", "quarantined": "red", "down": "red"}


def _note(replica: Any) -> str:
    from serving.gateway.api.answers import GuardVerdict

    check = replica["check"]
    if replica["state"] not in ("serving", "quarantined") and replica.get("phase") not in (None, "ready"):
        return str(replica["phase"])
    if replica["problem"] or not check:
        return str(replica["problem"] or "")
    if check["outcome"] == "passed":
        return "known answers passed"
    if not check["asked"] and not check["said"]:
        return f"{check['outcome']}: an admin key sees the details"
    return replica.get("quarantine_notice") or GuardVerdict(check["outcome"], check["asked"], check["said"]).describe()


def print_status(report: Any) -> None:
    for model in report["models"]:
        # Under Compose these are all the recipes that were not started.
        if not model["replicas"]:
            where = f" at {', '.join(model['unresolved'])}" if model["unresolved"] else ""
            typer.secho(f"{model['name']}: no replicas{where}", dim=True)
            continue
        readiness = "ready" if model["ready"] else "not ready"
        name = typer.style(model["name"], bold=True)
        commits = "".join({f", commit {each['commit']}" for each in model["replicas"] if each.get("commit")})
        typer.echo(f"{name}: {readiness}, guard {model['guard']}, {model['queued']} queued{commits}")
        width = max((len(replica["url"]) for replica in model["replicas"]), default=0)
        for replica in model["replicas"]:
            state = typer.style(f"{replica['state']:11}", fg=_COLOURS.get(replica["state"], "yellow"))
            typer.echo(f"  {replica['url']:{width}}  {state}  load {replica['load']:<4} {_note(replica)}".rstrip())
        for name in model["unresolved"]:
            typer.echo(f"  {name}  has no addresses")
    if report["config_error"]:
        typer.secho(
            f"The last config change was rejected, and the old settings still apply: {report['config_error']}", fg="red"
        )
    if problem := report.get("store_error"):
        typer.secho(f"The store is down, so limits apply per gateway and usage is buffered: {problem}", fg="red")
    if warning := report.get("store_warning"):
        typer.secho(warning, fg="yellow")


def status(
    url: GatewayUrlOption = "http://127.0.0.1:8000",
    as_json: JsonOption = False,
) -> None:
    """Show a running gateway's models and replicas. Authenticates with PATCHBAY_API_KEYS or its _FILE."""
    from serving.cli.gateway_client import gateway_status

    report = gateway_status(url)
    if as_json:
        typer.echo(json.dumps(report, indent=2))
    else:
        print_status(report)


def register(app: typer.Typer) -> None:
    app.command()(status)
