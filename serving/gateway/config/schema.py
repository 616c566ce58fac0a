"""The gateway's configuration file."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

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
from serving.catalog.suggest import suggest
from serving.errors import UsageError
from serving.gateway.wire.addresses import Address, parse_address


def check_secret(secret: str) -> str:
    secret = secret.strip()
    if not re.fullmatch(r"[!-~]+", secret):
        raise ValueError("a key must be printable ASCII with no spaces, and not empty")
    return secret


def _beside_config(path: str | Path, info: ValidationInfo) -> Path:
    folder = Path(info.context["path"]).parent if info.context else Path()
    return folder / Path(path).expanduser()


Secret = Annotated[str, AfterValidator(check_secret)]
Name = Annotated[str, Field(min_length=1)]
Names = Annotated[tuple[Name, ...], BeforeValidator(as_list)]
Url = Annotated[Address, PlainValidator(parse_address, json_schema_input_type=str)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class ModelConfig(Document):
    replicas: Annotated[tuple[Url, ...], BeforeValidator(as_list)]
    aliases: Names = ()
    recipe: str | None = None
    known_answers: KnownAnswers = Field(default_factory=KnownAnswers)
    guard: Literal["enforce", "warn", "off"] = "enforce"
    routing: Literal["prefix", "round-robin"] = "prefix"
    replica_concurrency: int = Field(default=512, gt=0)
    queue: int = Field(default=256, ge=0)
    stored_responses: bool = False
    engine_key: Secret | None = Field(default=None, repr=False)

    @model_validator(mode="before")
    @classmethod
    def _fill_from_recipe(cls, data: Any, info: ValidationInfo) -> Any:
        if not isinstance(data, dict) or not isinstance(reference := data.get("recipe"), str):
            return data
        if reference.lower() not in shipped_recipe_names() and (path := _beside_config(reference, info)).is_file():
            reference = str(path)
        try:
            recipe = load_recipe(reference)
        except UsageError as error:
            raise key_error("recipe", str(error)) from None
        filled = {**data, "aliases": [*as_list(data.get("aliases") or []), recipe.checkpoint]}
        if all(data.get(spelling) is None for spelling in ("known-answers", "known_answers")):
            filled.pop("known_answers", None)
            filled["known-answers"] = recipe.known_answers
        return filled

    @field_validator("guard", mode="before")
    @classmethod
    def _read_false_as_off(cls, guard: Any) -> Any:
        # Helm and other YAML 1.1 tools turn a bare `off` into false.
        return "off" if guard is False else guard


class KeyConfig(Document):
    key: Annotated[tuple[Secret, ...], BeforeValidator(as_list)] = Field(min_length=1, repr=False)
    models: Names | None = None
    requests_per_minute: int | None = Field(default=None, gt=0)
    concurrency: int | None = Field(default=None, gt=0)

    @model_validator(mode="before")
    @classmethod
    def _refuse_blank_models(cls, data: Any) -> Any:
        # Elsewhere a blank counts as absent. Here, commenting out the last model would open all of them.
        if isinstance(data, dict) and data.get("models", ()) is None:
            raise key_error("models", "'models' is blank. List some, write [] for none, or remove it to allow all")
        return data


def _expand_bare_key(entry: Any) -> Any:
    return entry if isinstance(entry, dict | KeyConfig) else {"key": entry}


_KeyEntry = Annotated[KeyConfig, BeforeValidator(_expand_bare_key, json_schema_input_type=KeyConfig | str | list[str])]


class KeysFile(Document):
    keys: dict[Name, _KeyEntry] = Field(default_factory=dict)


class Limits(Document):
    body_mib: float = Field(default=64, gt=0, allow_inf_nan=False)
    buffered_mib: float = Field(default=1024, gt=0, allow_inf_nan=False)


class Timeouts(Document):
    upload_stall: Seconds = 10
    upload: Seconds = 300
    queue: Seconds = 10
    connect: Seconds = 3
    reply: Seconds = 3600
    stream_stall: Seconds = 300
    slow_reader: Seconds = 60
    drain: Seconds = 120


class Checks(Document):
    health_interval: Seconds = 2
    health_timeout: Seconds = 5
    health_failures: int = Field(default=3, gt=0)
    hang: Seconds = 60
    guard_interval: Seconds = 300
    guard_recheck: Seconds = 15
    guard_timeout: Seconds = 120
    containment: Seconds = 300
    dns_interval: Seconds = 5
    reload_interval: Seconds = 1


class GatewayConfig(KeysFile):
    models: dict[Name, ModelConfig] = Field(min_length=1)
    keys_file: Annotated[Path, AfterValidator(_beside_config)] | None = None
    allow_anonymous: bool = False
    protect_metrics: bool = False
    access_log: bool = True
    limits: Limits = Field(default_factory=Limits)
    timeouts: Timeouts = Field(default_factory=Timeouts)
    checks: Checks = Field(default_factory=Checks)

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        if self.limits.buffered_mib < self.limits.body_mib:
            raise key_error("limits", "buffered-mib, the room for all bodies together, cannot be less than body-mib")
        return self

    @model_validator(mode="after")
    def _check_models_of_keys(self) -> Self:
        if problems := self.unknown_models(self.keys):
            raise key_error("keys", problems[0])
        return self

    def unknown_models(self, keys: dict[str, KeyConfig]) -> list[str]:
        return [
            f"the key '{name}' lists '{model}', which is not under 'models'. {suggest(model, self.models)}"
            for name, key in keys.items()
            for model in key.models or ()
            if model not in self.models
        ]

    def owners(self) -> dict[str, list[str]]:
        """The models that answer to each name. A model's own name outranks any alias."""
        owners: dict[str, list[str]] = {}
        for name, model in self.models.items():
            for alias in dict.fromkeys(model.aliases):
                owners.setdefault(alias, []).append(name)
        return owners | {name: [name] for name in self.models}
