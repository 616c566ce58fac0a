"""`patchbay status`."""

import contextlib
import json
import os
from typing import Annotated, Any

import typer

from serving.cli.options import JsonOption
from serving.errors import PatchbayError, UsageError

_COLOURS = {"serving": "green", "quarantined": "red", "down": "red"}


def _fetch(url: str) -> Any:
    from http.client import HTTPConnection, HTTPException, HTTPSConnection

    from serving.gateway.config.keys import KEYS_VARIABLE, own_key
    from serving.gateway.wire.addresses import parse_address

    try:
        address = parse_address(url if "://" in url else f"http://{url}")
    except ValueError as error:
        raise UsageError(f"--url: {error}.") from None
    key = own_key(os.environ)
    connection = (HTTPSConnection if address.tls_name else HTTPConnection)(address.host, address.port, timeout=10)
    try:
        connection.request("GET", f"{address.prefix}/status", headers={"x-api-key": key} if key else {})
        reply = connection.getresponse()
        body = reply.read()
    except (OSError, HTTPException) as error:
        raise PatchbayError(f"No gateway answers at {address}: {error}. Start one, or name it with --url.") from None
    finally:
        connection.close()
    if reply.status == 401:
        raise PatchbayError(f"The gateway at {address} needs a valid key. Put one first in {KEYS_VARIABLE}.")
    with contextlib.suppress(ValueError):
        if isinstance(report := json.loads(body), dict) and {"models", "config_error"} <= report.keys():
            return report
    raise PatchbayError(f"{address} is not a Patchbay gateway: /status answered {reply.status}.")


def _note(replica: Any) -> str:
    check = replica["check"]
    if replica["problem"] or not check:
        return str(replica["problem"] or "")
    if check["outcome"] == "passed":
        return "known answers passed"
    # repr keeps a broken model's control characters away from the terminal.
    return f"{check['outcome']}: asked {check['asked']!r}, got {check['said']!r}"


def _print(report: Any) -> None:
    for model in report["models"]:
        # Under Compose these are all the recipes that were not started.
        if not model["replicas"]:
            typer.secho(f"{model['name']}: no replicas at {', '.join(model['unresolved']) or 'all'}", dim=True)
            continue
        readiness = "ready" if model["ready"] else "not ready"
        name = typer.style(model["name"], bold=True)
        typer.echo(f"{name}: {readiness}, guard {model['guard']}, {model['queued']} queued")
        width = max((len(replica["url"]) for replica in model["replicas"]), default=0)
        for replica in model["replicas"]:
            state = typer.style(f"{replica['state']:11}", fg=_COLOURS.get(replica["state"], "yellow"))
            typer.echo(f"  {replica['url']:{width}}  {state}  load {replica['load']:<4} {_note(replica)}".rstrip())
        for name in model["unresolved"]:
            typer.echo(f"  {name}  has no addresses")
    if report["config_error"]:
        typer.secho(
            f"The last change was refused, and the old settings still apply: {report['config_error']}", fg="red"
        )


def status(
    url: Annotated[str, typer.Option(envvar="PATCHBAY_URL", help="The gateway's address.")] = "http://127.0.0.1:8000",
    as_json: JsonOption = False,
) -> None:
    """Show models and replicas as a running gateway sees them. Takes a key from PATCHBAY_API_KEYS or its _FILE."""
    report = _fetch(url)
    if as_json:
        typer.echo(json.dumps(report, indent=2))
    else:
        _print(report)


def register(app: typer.Typer) -> None:
    app.command()(status)
