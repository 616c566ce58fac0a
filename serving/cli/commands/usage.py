"""`patchbay usage`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlencode

import typer

from serving.cli.options import GatewayUrlOption, JsonOption
from serving.errors import PatchbayError, UsageError

_DAY = "a UTC day such as 2027-01-31, or days ago such as 7d"
_HEADINGS = {
    "requests": "Requests",
    "prompt_tokens": "Prompt",
    "cached_tokens": "Cached",
    "output_tokens": "Output",
    "estimated_tokens": "Estimated",
}


def _print(report: Any) -> None:
    from serving.cli.tables import print_table

    by, total = report["by"], report["total"]
    by_key = f" by the key {report['key']!r}" if report["key"] else ""
    if not report["rows"]:
        typer.echo(f"Nothing was used{by_key} from {report['since']} to {report['until']}, UTC.")
    else:
        typer.echo(f"Tokens used{by_key} from {report['since']} to {report['until']}, UTC\n")
        counts = [name for name in _HEADINGS if name != "estimated_tokens" or total["estimated_requests"]]
        rows = [*report["rows"], dict.fromkeys(by, "") | {by[0]: "Total"} | total]
        headings = [*map(str.capitalize, by), *(_HEADINGS[name] for name in counts)]
        print_table(headings, [[row[name] for name in (*by, *counts)] for row in rows])
    if estimated := total["estimated_requests"]:
        typer.echo(f"\nEstimated: the part of Prompt and Output from requests that gave no count ({estimated:,}).")
    for budget in report["budgets"]:
        left = f"{budget['left']:,} of {budget['tokens']:,} tokens"
        typer.echo(f"This key has {left} left for the {budget['period']}, until {budget['resets']}.")


def usage(
    url: GatewayUrlOption = "http://127.0.0.1:8000",
    by: Annotated[
        list[str] | None,
        typer.Option(help="key, model, month, day or hour; or several, comma-separated. Default: key."),
    ] = None,
    since: Annotated[str, typer.Option(help=f"The first day: {_DAY}. Default: 30 days in all.")] = "",
    until: Annotated[str, typer.Option(help="The last day. Default: today.")] = "",
    key: Annotated[str, typer.Option(help="Only the key of this name.")] = "",
    model: Annotated[str, typer.Option(help="Only this model.")] = "",
    as_json: JsonOption = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Show token usage. Authenticates with PATCHBAY_API_KEYS or its _FILE; an admin key sees all keys."""
    from serving.cli.gateway_client import query_gateway
    from serving.cli.tables import print_csv

    if as_json and as_csv:
        raise UsageError("Give --json or --csv, not both.")
    query = {"by": ",".join(by or ()), "since": since, "until": until, "key": key, "model": model}
    report = query_gateway(url, f"/usage?{urlencode(query, errors='replace')}", {"rows", "total"})
    if as_json:
        typer.echo(json.dumps(report, indent=2))
    elif as_csv:
        columns = [*report["by"], *report["total"]]
        print_csv(columns, ([row[name] for name in columns] for row in report["rows"]))
    else:
        _print(report)
    if problem := report["store_error"]:
        typer.echo(
            f"patchbay: warning: The store cannot be written, so the latest usage is missing. {problem}.", err=True
        )
    if warning := report.get("store_warning"):
        typer.echo(f"patchbay: warning: {warning}", err=True)


def merge_usage(
    files: Annotated[list[Path], typer.Argument(help="SQLite ledgers.", exists=True, dir_okay=False)],
    store: Annotated[
        str,
        typer.Option(help="The SQLite file or Valkey to add to. Default: PATCHBAY_STORE, or else the default ledger."),
    ] = "",
) -> None:
    """Add the usage in ledger files to a store. It is safe to repeat, and to run while gateways are running."""
    import asyncio

    from serving.gateway.accounts.accounting import open_store
    from serving.gateway.accounts.migration import merge_ledger
    from serving.gateway.accounts.store import StoreError
    from serving.gateway.config.schema import parse_store

    try:
        location = parse_store(given) if (given := store or os.environ.get("PATCHBAY_STORE", "").strip()) else None
    except ValueError as error:
        raise UsageError(f"The store: {error}.") from None

    async def merge() -> None:
        target = open_store(location)
        try:
            for file in files:
                added = await merge_ledger(target, file, [])
                typer.echo(f"Merged {file} into {target.name}." if added else f"{file} has nothing new.")
        except StoreError as error:
            raise PatchbayError(f"Cannot write to {target.name}: {error}. Run this again to finish.") from None
        finally:
            await target.close()

    asyncio.run(merge())


def register(app: typer.Typer) -> None:
    app.command()(usage)
    app.command()(merge_usage)
