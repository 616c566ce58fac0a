"""The gateway's configuration file."""

import contextlib
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationInfo,
    field_validator,
    model_validator,
)

from serving.catalog.documents import Document, key_error
from serving.catalog.known_answers import KnownAnswers, as_list
from serving.catalog.recipes import load_recipe, shipped_recipe_names
from serving.catalog.references import Reference, load_reference
from serving.catalog.suggestions import did_you_mean, suggest
from serving.errors import UsageError
from serving.gateway.config.key_schema import KeyConfig as KeyConfig
from serving.gateway.config.key_schema import KeysFile as KeysFile
from serving.gateway.config.key_schema import Name, Names, Secret
from serving.gateway.config.key_schema import check_secret as check_secret
from serving.gateway.wire.addresses import Address, parse_address


def _expanded(path: str | Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path's method raises for a user that does not exist


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - Path's method raises for a long name, and quotes it


def _relative_to_config(path: str | Path, info: ValidationInfo) -> Path:
    folder = Path(info.context["path"]).parent if info.context else Path()
    return folder / _expanded(path)


def _read_reference(path: object, info: ValidationInfo) -> Reference | None:
    # Helm and other YAML 1.1 tools turn a bare `off` into false.
    if path is False or path == "off":
        return None
    if not isinstance(path, str):
        raise ValueError("give the path of a file from `patchbay reference`, or off")
    if not _is_file(_relative_to_config(path, info)):
        raise ValueError("there is no such file. Give the path of one from `patchbay reference`, or off")
    try:
        return load_reference(_relative_to_config(path, info))
    except UsageError as error:
        raise ValueError(str(error).removesuffix(".")) from None


def parse_store(location: str) -> str | Path:
    """Returns a Valkey URL, or the path of a SQLite file."""
    # A mistyped URL must not be taken for a path, which is shown in full, password included.
    if not re.search(r"://|^(valkey|redis)s?(:|//)|:[^/]*@|@[^/]*:\d+(/\d*)?$", location := location.strip()):
        return _expanded(location)
    with contextlib.suppress(ValueError):
        url = urlsplit(location)
        known = url.scheme in ("valkey", "valkeys", "redis", "rediss")
        password_cut = "@" in url.query.partition("=")[0] + url.fragment
        if known and not password_cut and url.hostname and url.port != 0 and re.fullmatch(r"/?\d*", url.path):
            return location
    # The value is not quoted, since it may hold a password.
    raise ValueError("give a file's path, or valkey://[[USER]:PASSWORD@]HOST[:PORT][/DB], with valkeys:// for TLS")


def _store_relative_to_config(location: str, info: ValidationInfo) -> str:
    return str(_relative_to_config(path, info)) if isinstance(path := parse_store(location), Path) else path


def secret_from_environment(variable: str) -> str | None:
    """Returns the variable's secret, or None if it is unset or empty."""
    try:
        return check_secret(value) if (value := os.environ.get(variable, "").strip()) else None
    except ValueError as error:
        raise UsageError(f"{variable}: {error}.") from None


def check_origin(origin: str) -> str:
    origin = origin.strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://([\w.-]+|\[[0-9a-f:]+\])(:\d+)?", origin, re.ASCII):
        raise ValueError("this is not an origin. Write one such as https://chat.example.com, or * for any")
    # A browser leaves out the default port.
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


def check_host(host: str) -> str:
    if not (match := re.fullmatch(r"(\*|[\w-]+(?:\.[\w-]+)*)\.?(:\d+)?", host.strip().lower(), re.ASCII)):
        raise ValueError("this is not a host name. Write one such as llm.example.com, or * for any")
    return match[1]


Url = Annotated[Address, PlainValidator(parse_address, json_schema_input_type=str)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class ModelConfig(Document):
    replicas: Annotated[tuple[Url, ...], BeforeValidator(as_list)] = Field(
        description="Engines' URLs: `http://`, `https://` or `dns+http://`. A trailing `/` or `/v1` is ignored."
    )
    aliases: Names = Field(default=(), description="Other accepted values of `model`, such as `default`.")
    adapters: Names = Field(
        default=(),
        description="LoRA adapters that the engines serve. They are listed as models. Default: the recipe's.",
    )
    fallbacks: Names = Field(
        default=(), description="Models that serve its requests, in this order, while this one is unavailable."
    )
    recipe: str | None = Field(
        default=None,
        description="A recipe's name or path. Gives its known answers and reference, and its checkpoint as an alias.",
    )
    known_answers: KnownAnswers = Field(
        default_factory=KnownAnswers,
        description="Prompts for the guard, written as in a recipe. Default: the recipe's.",
    )
    reference: Annotated[
        Reference | None, PlainValidator(_read_reference, json_schema_input_type=str | Literal[False])
    ] = Field(
        default=None,
        repr=False,
        description="A file from `patchbay reference`, by which the guard finds a replica that has drifted, or `off`. "
        "Default: the recipe's.",
    )
    reference_confirmed: bool = Field(
        default=True,
        description="The replicas are meant to match the reference. If not, drift counts only while a replica that has "
        "matched it is running. Default: true, except for a shipped recipe's own.",
    )
    guard: Literal["enforce", "warn", "off"] = Field(
        default="enforce",
        description="`enforce` quarantines a replica that answers wrongly, `warn` only reports it, and "
        "`off` runs no checks.",
    )
    routing: Literal["prefix", "round-robin"] = Field(
        default="prefix",
        description="`prefix` keeps a conversation on one replica, and `round-robin` rotates through them.",
    )
    replica_concurrency: int = Field(
        default=512,
        gt=0,
        description="Sequences (prompts times `n`) that one gateway process has in flight on one replica. Some are "
        "reserved for other keys.",
    )
    queue: int = Field(default=256, ge=0, description="Requests that may wait for a slot. Beyond that, 503.")
    wait: float = Field(
        default=0,
        ge=0,
        allow_inf_nan=False,
        description="Seconds that a request waits in the queue while no replica serves, as in a restart or a scale "
        "from zero. A fallback is tried after that.",
    )
    stored_responses: bool | None = Field(
        default=None,
        description="Unset, only Patchbay's engines store responses. `true` adds vLLM's own store.",
    )
    engine_key: Secret | None = Field(
        default=None,
        repr=False,
        description="Sent to the engines as a bearer token, for vLLM's `--api-key`. Default: `PATCHBAY_ENGINE_KEY`.",
    )

    @model_validator(mode="before")
    @classmethod
    def _fill_from_recipe(cls, data: Any, info: ValidationInfo) -> Any:
        if not isinstance(data, dict) or not isinstance(reference := data.get("recipe"), str):
            return data
        if reference.lower() not in (shipped := shipped_recipe_names()):
            if _is_file(path := _relative_to_config(reference, info)):
                reference = str(path)
            elif not _is_file(_expanded(reference)):
                raise key_error("recipe", f"there is no such recipe or file. {suggest(reference, shipped)}")
        try:
            recipe = load_recipe(reference)
        except UsageError as error:
            raise key_error("recipe", str(error)) from None
        filled = {**data, "aliases": [*as_list(data.get("aliases") or []), recipe.checkpoint]}
        if data.get("adapters") is None:
            filled["adapters"] = list(recipe.adapters)
        if all(data.get(spelling) is None for spelling in ("known-answers", "known_answers")):
            filled.pop("known_answers", None)
            filled["known-answers"] = recipe.known_answers
        if recipe.reference and data.get("reference") is None:
            filled["reference"] = str(recipe.reference)
            if not {"reference-confirmed", "reference_confirmed"} & data.keys():
                # Its engines may have been given another checkpoint, which the gateway cannot know.
                filled["reference-confirmed"] = not recipe.has_shipped_reference
        return filled

    @field_validator("guard", mode="before")
    @classmethod
    def _read_false_as_off(cls, guard: Any) -> Any:
        # Helm and other YAML 1.1 tools turn a bare `off` into false.
        return "off" if guard is False else guard


class Limits(Document):
    body_mib: float = Field(default=64, gt=0, allow_inf_nan=False, description="One request body or WebSocket message.")
    buffered_mib: float = Field(
        default=1024,
        gt=0,
        allow_inf_nan=False,
        description="All bodies together. A body is held until its response begins. An eighth is reserved for keys "
        "that hold less. A memory limit must cover this, a sixteenth more, and three times `body-mib`.",
    )


class Timeouts(Document):
    upload_stall: Seconds = Field(
        default=10, description="An idle new connection, a request's headers, and each pause in its body."
    )
    upload: Seconds = Field(default=300, description="A whole body.")
    queue: Seconds = Field(default=10, description="The wait for a slot on a replica.")
    connect: Seconds = Field(default=3, description="Connecting to a replica.")
    reply: Seconds = Field(default=3600, description="The wait for a non-streaming response.")
    stream_stall: Seconds = Field(
        default=300, description="The wait for a stream's first event, and each pause after it."
    )
    slow_reader: Seconds = Field(default=60, description="How long a client may leave its response unread.")
    drain: Seconds = Field(default=120, description="The time that requests get to finish after SIGTERM.")


class Checks(Document):
    health_interval: Seconds = Field(default=2, description="Between calls of an engine's `/health`.")
    health_timeout: Seconds = Field(default=5, description="For one such call.")
    health_failures: int = Field(default=3, gt=0, description="Consecutive timeouts that eject a replica.")
    hang: Seconds = Field(
        default=60, description="Time without output before a one-token probe, and that probe's timeout."
    )
    guard_interval: Seconds = Field(default=300, description="Between known-answer checks.")
    guard_recheck: Seconds = Field(
        default=15,
        description="The same after a degenerate response or an inconclusive check, and in quarantine.",
    )
    guard_timeout: Seconds = Field(default=120, description="For one known-answer prompt.")
    containment: Seconds = Field(
        default=300, description="How long a body is first blocked after two replicas crashed on it."
    )
    dns_interval: Seconds = Field(default=5, description="Between lookups of a `dns+` name.")
    reload_interval: Seconds = Field(default=0.25, description="Between polls of this file and the keys file.")


class GatewayConfig(KeysFile):
    models: dict[Name, ModelConfig] = Field(
        min_length=1, description="The models, each under the name that clients send."
    )
    keys_file: Annotated[Path, AfterValidator(_relative_to_config)] | None = Field(
        default=None, description="A file of more keys. Default: the one that `PATCHBAY_API_KEYS_FILE` names."
    )
    allow_anonymous: bool = Field(
        default=False, description="While there is no key at all, serve anyone, on any address."
    )
    protect_metrics: bool = Field(
        default=False, description="`/metrics` needs a key. Otherwise anyone sees each model's name and totals."
    )
    store: Annotated[Name, AfterValidator(_store_relative_to_config)] | None = Field(
        default=None,
        repr=False,
        description="Where usage is kept: a SQLite file, or `valkey://HOST:PORT`. It is read at startup. Default: "
        "`PATCHBAY_STORE`, or else a file in the data folder, `PATCHBAY_DATA`.",
    )
    cors_origins: Annotated[tuple[Annotated[str, AfterValidator(check_origin)], ...], BeforeValidator(as_list)] = Field(
        default=(),
        description="Origins whose pages may call the gateway, or `*`. Default: those in `PATCHBAY_CORS_ORIGINS`.",
    )
    allowed_hosts: Annotated[tuple[Annotated[str, AfterValidator(check_host)], ...], BeforeValidator(as_list)] = Field(
        default=(),
        description="DNS names by which a gateway with no keys is reached, such as a reverse proxy's, or `*`. Default: "
        "those in `PATCHBAY_ALLOWED_HOSTS`.",
    )
    access_log: bool = Field(default=True, description="Log a line for each request.")
    limits: Limits = Field(default_factory=Limits, description="Sizes, in MiB.")
    timeouts: Timeouts = Field(default_factory=Timeouts, description="Timeouts, in seconds.")
    checks: Checks = Field(
        default_factory=Checks, description="The timing of health checks, the guard and reloading, in seconds."
    )

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        if self.limits.buffered_mib < self.limits.body_mib:
            raise key_error("limits", "buffered-mib, the limit for all bodies together, cannot be less than body-mib")
        return self

    @model_validator(mode="after")
    def _check_models_of_keys(self) -> Self:
        for name, key in self.keys.items():
            if wrong := next((model for model in key.models or () if model not in self.models), None):
                problem = f"this key lists a model that is not under 'models'.{did_you_mean(wrong, self.models)}"
                raise key_error(("keys", name, "models"), problem)
        return self

    @model_validator(mode="after")
    def _check_fallbacks(self) -> Self:
        for name, model in self.models.items():
            others = self.models.keys() - {name}
            if wrong := next((each for each in model.fallbacks if each not in others), None):
                problem = f"one of these 'fallbacks' is not another model here.{did_you_mean(wrong, others)}"
                raise key_error(("models", name, "fallbacks"), problem)
        return self

    def owners(self) -> dict[str, list[str]]:
        """Maps each model name, alias and adapter to the models that have it.

        A model's own name wins over any alias.
        """
        owners: dict[str, list[str]] = {}
        for name, model in self.models.items():
            for alias in dict.fromkeys((*model.aliases, *model.adapters)):
                owners.setdefault(alias, []).append(name)
        return owners | {name: [name] for name in self.models}
