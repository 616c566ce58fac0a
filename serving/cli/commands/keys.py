"""`patchbay keys`."""

import json
import os
import re
import sys
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from serving.cli.options import JsonOption
from serving.errors import PatchbayError, UsageError

if TYPE_CHECKING:
    from serving.gateway.config.keys import KeySource
    from serving.gateway.config.schema import GatewayConfig, KeyConfig

keys = typer.Typer(help="Create, list and revoke the API keys in a keys file.", no_args_is_help=True)

NameArgument = Annotated[str, typer.Argument(help="The key's name, as usage, metrics and logs show it.")]
FileOption = Annotated[
    Path | None, typer.Option("--file", help="The keys file. Default: that of --config, or PATCHBAY_API_KEYS_FILE.")
]
ConfigOption = Annotated[
    Path | None, typer.Option("--config", help="A gateway config file, which names the keys file.")
]
_LIMITS = ("requests-per-minute", "tokens-per-minute", "tokens-per-day", "tokens-per-month", "concurrency", "weight")


def _keys_file(file: Path | None, named: Path | None) -> Path | None:
    from serving.gateway.config.keys import KEYS_FILE_VARIABLE

    path = file or named or os.environ.get(KEYS_FILE_VARIABLE)
    return Path(path).expanduser() if path else None


def _no_file_error(config: Path | None) -> UsageError:
    from serving.gateway.config.keys import KEYS_FILE_VARIABLE

    if config:
        return UsageError(f"{config} names no keys file. Add a line such as 'keys-file: keys.yaml'.")
    return UsageError(f"Name the keys file with --file, or set {KEYS_FILE_VARIABLE}, which the gateway reads too.")


def _sources(file: Path | None, config: Path | None) -> "tuple[list[KeySource], GatewayConfig | None]":
    """Returns the key sources that a gateway would read. With --file, that file replaces the environment's keys."""
    from serving.gateway.config.keys import environment_source, load_config, read_keys_text
    from serving.gateway.config.keys_file import parse_editable_keys

    gateway, inline = load_config(config) if config else (None, None)
    sources = [inline] if inline else []
    if not file and (from_environment := environment_source(os.environ)).keys:
        sources.append(from_environment)
    if path := _keys_file(file, gateway.keys_file if gateway else None):
        sources.append(parse_editable_keys(path, read_keys_text(path)))
    return sources, gateway


def _expiry_time(text: str) -> str:
    if not (span := re.fullmatch(r"(\d{1,5})([dh])", text.strip(), re.ASCII)):
        return text
    hours = int(span[1]) * (24 if span[2] == "d" else 1)
    return (datetime.now(UTC) + timedelta(hours=hours)).isoformat(timespec="seconds")


@keys.command()
def create(
    name: NameArgument,
    file: FileOption = None,
    config: ConfigOption = None,
    models: Annotated[
        list[str] | None, typer.Option("--models", "--model", help="Comma-separated models it may use. Default: all.")
    ] = None,
    admin: Annotated[bool, typer.Option("--admin", help="It can see every key's usage.")] = False,
    expires: Annotated[str | None, typer.Option(help="A UTC day or time, or a duration such as 90d or 12h.")] = None,
    requests_per_minute: Annotated[int | None, typer.Option(help="Default: no limit.")] = None,
    tokens_per_minute: Annotated[int | None, typer.Option(help="Prompt and output tokens.")] = None,
    tokens_per_day: Annotated[int | None, typer.Option(help="A budget for each UTC day.")] = None,
    tokens_per_month: Annotated[int | None, typer.Option(help="A budget for each UTC month.")] = None,
    concurrency: Annotated[int | None, typer.Option(help="Maximum requests in flight.")] = None,
    weight: Annotated[float, typer.Option(help="Its relative share of a saturated model.")] = 1,
    batch: Annotated[bool, typer.Option("--batch", help="Its requests wait behind those of other keys.")] = False,
    cache_group: Annotated[
        str | None, typer.Option(help="Keys in one group share the engines' caches. Default: its own.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Print a new key, once, and add its hash to the file. A running gateway picks it up at once."""
    from serving.catalog.suggestions import suggest
    from serving.gateway.config.keys import load_config
    from serving.gateway.config.keys_file import create_key

    gateway = load_config(config)[0] if config else None
    if not (path := _keys_file(file, gateway.keys_file if gateway else None)):
        raise _no_file_error(config)
    limits = (requests_per_minute, tokens_per_minute, tokens_per_day, tokens_per_month, concurrency, weight)
    settings: dict[str, object] = dict(zip(_LIMITS, limits, strict=True))
    settings |= {
        "admin": admin,
        "batch": batch,
        "cache-group": cache_group,
        "expires": expires and _expiry_time(expires),
    }
    if models:
        settings["models"] = listed = [model.strip() for given in models for model in given.split(",")]
        if gateway and (unknown := next((model for model in listed if model not in gateway.models), None)):
            raise UsageError(f"--models: {config} has no such model. {suggest(unknown, gateway.models)}")
    if gateway and name in gateway.keys:
        raise UsageError(f"{config} has a key of that name. Choose another name.")
    secret = create_key(path, name, settings)
    typer.echo(json.dumps({"name": name, "key": secret}) if as_json else secret)
    typer.echo(f"That is the key '{name}'. It is not shown again: {path} has only its hash.", err=True)


def _as_json(name: str, key: "KeyConfig", location: str) -> dict[str, object]:
    fields = key.model_dump(mode="json", exclude={"key", "hash"})
    return {
        "name": name,
        "stored": "plain" if key.key else "hashed",
        "expired": key.expired,
        **fields,
        "source": location,
    }


def _row(name: str, key: "KeyConfig", location: str) -> list[str]:
    given = key.model_dump(by_alias=True, exclude_defaults=True)
    terms: list[str] = [word for word in ("admin", "batch") if word in given]
    terms += [f"{field} {given[field]}" for field in (*_LIMITS, "cache-group") if field in given]
    ends = f"{key.expires:%Y-%m-%d %H:%M} UTC{', expired' * key.expired}" if key.expires else "never"
    models = "all" if key.models is None else ", ".join(key.models) or "none"
    return [name, "plain" if key.key else "hashed", ends, models, ", ".join(terms), location]


def _redacted_keys(
    sources: "list[KeySource]", gateway: "GatewayConfig | None"
) -> "Iterator[tuple[str, KeyConfig, str]]":
    """Yield each key and its location, hiding any name, model or group that may be a misplaced secret."""
    from serving.gateway.config.key_schema import hash_of

    hashes = {
        each for source in sources for key in source.keys.values() for each in (*key.hash, *map(hash_of, key.key))
    }

    def redact(text: str) -> str:
        return "(a secret)" if text.isascii() and hash_of(text) in hashes else text

    def redact_model(model: str) -> str:
        known = model in gateway.models if gateway else not model.startswith(("sk-", "pb-"))
        return redact(model) if known else "(unknown)"

    for source in sources:
        for name, key in source.keys.items():
            models = key.models and tuple(map(redact_model, key.models))
            update = {"models": models, "cache_group": key.cache_group and redact(key.cache_group)}
            yield name if name in key.key else redact(name), key.model_copy(update=update), source.locations[name]


@keys.command("list")
def list_keys(file: FileOption = None, config: ConfigOption = None, as_json: JsonOption = False) -> None:
    """List the keys, their limits and where each is, without their secrets."""
    from serving.cli.tables import print_table

    sources, gateway = _sources(file, config)
    if not sources:
        raise _no_file_error(config)
    found = _redacted_keys(sources, gateway)
    if as_json:
        typer.echo(json.dumps([_as_json(*entry) for entry in found], indent=2))
    else:
        print_table(["Name", "Stored", "Expires", "Models", "Settings", "Source"], [_row(*entry) for entry in found])


@keys.command("name")
def name_key(file: FileOption = None, config: ConfigOption = None) -> None:
    """Read a key from standard input, and print its name. With no file, that is the name it has as a plain key."""
    from serving.gateway.config.key_schema import check_secret, hash_of
    from serving.gateway.config.keys import derived_name

    sources, _ = _sources(file, config)
    try:
        secret = check_secret(
            typer.prompt("Key", hide_input=True, err=True) if sys.stdin.isatty() else sys.stdin.read()
        )
    except ValueError:
        raise UsageError("Give one key on standard input: printable ASCII with no spaces.") from None
    digest = hash_of(secret)
    names = [name for each in sources for name, key in each.keys.items() if secret in key.key or digest in key.hash]
    if sources and not names:
        raise PatchbayError("That is not one of the keys that `patchbay keys list` shows.")
    typer.echo(names[0] if names else derived_name(secret))


@keys.command()
def revoke(name: NameArgument, file: FileOption = None, config: ConfigOption = None) -> None:
    """Remove a key from the file. Its usage stays in the ledger."""
    from serving.catalog.documents import read_text
    from serving.gateway.config.keys import KEYS_VARIABLE, environment_source, load_config
    from serving.gateway.config.keys_file import revoke_key
    from serving.gateway.config.revocation import ListedKeys

    # An error in the gateway's config must not block a revocation, so the file is not validated.
    gateway = ListedKeys(read_text(config, errors="replace").encode() if config else None)
    if name in gateway.names:
        raise UsageError(f"That key is in {config} itself. Remove it there.")
    if not file and name.startswith("key-") and (location := environment_source(os.environ).locations.get(name)):
        raise UsageError(f"That is {location}. Remove it from {KEYS_VARIABLE}, and restart the gateway.")
    named = gateway.keys_file(config.parent) if config else None
    if config and not file and not named:
        load_config(config)  # Raises if an error in it is why it names no file.
    if not (path := _keys_file(file, named)):
        raise _no_file_error(config)
    warnings = revoke_key(path, name)
    typer.echo(f"Revoked '{name}'.")
    for warning in warnings:
        typer.echo(warning, err=True)


def register(app: typer.Typer) -> None:
    app.add_typer(keys, name="keys")
