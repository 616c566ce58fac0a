"""The schema of an API key's entry, in the gateway's config file or a keys file."""

import contextlib
import re
from datetime import UTC, datetime
from hashlib import sha256
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from serving.catalog.documents import Document, key_error
from serving.catalog.known_answers import as_list

_HASH_PREFIX = "sha256:"
# Generated keys, Patchbay's or OpenAI-style: a prefix, then a long random part.
_GENERATED = re.compile(r"(pb|sk)-(?=.*[A-Z0-9])(?=.*[A-Za-z0-9]{20})[\w-]{32,}|pb-(?=.*[A-Z])[\w-]{43}", re.ASCII)


def check_secret(secret: str) -> str:
    secret = secret.strip()
    if not re.fullmatch(r"[!-~]+", secret):
        raise ValueError("a key must be printable ASCII with no spaces, and not empty")
    return secret


def check_name(name: str) -> str:
    """Reject a name that looks like a secret, since names appear in logs, metrics and usage."""
    if _GENERATED.fullmatch(name):
        raise ValueError("this looks like a secret, where a name belongs. A key's entry is NAME: SECRET")
    return name


def hash_of(secret: str) -> str:
    """Returns a secret's stored form. A generated key has 256 random bits, so a fast unsalted hash is enough."""
    return _HASH_PREFIX + sha256(secret.encode()).hexdigest()


def _check_hash(text: str) -> str:
    if not re.fullmatch(_HASH_PREFIX + "[0-9a-f]{64}", text := text.strip().lower()):
        raise ValueError(f"a hash is {_HASH_PREFIX} and 64 hexadecimal digits. A plain secret goes under 'key'")
    return text


def parse_time(given: object) -> datetime:
    with contextlib.suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(str(given).strip())
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    raise ValueError("this is not a time. Write a day such as 2027-01-31, or 2027-01-31T18:00+01:00")


Secret = Annotated[str, AfterValidator(check_secret)]
Name = Annotated[str, Field(min_length=1), AfterValidator(check_name)]
Names = Annotated[tuple[Name, ...], BeforeValidator(as_list)]
_Limit = Annotated[int, Field(gt=0)]


class KeyConfig(Document):
    model_config = ConfigDict(json_schema_extra={"anyOf": [{"required": ["key"]}, {"required": ["hash"]}]})

    key: Annotated[tuple[Secret, ...], BeforeValidator(as_list)] = Field(
        default=(), repr=False, description="The secret, or a list of them during a rotation. Give this or `hash`."
    )
    hash: Annotated[tuple[Annotated[str, AfterValidator(_check_hash)], ...], BeforeValidator(as_list)] = Field(
        default=(), repr=False, description="`sha256:` and the secret's digest, or a list of those."
    )
    models: Names | None = Field(default=None, description="The models that it may use. `[]` is none. Default: all.")
    admin: bool = Field(default=False, description="It can see every key's usage.")
    expires: Annotated[datetime, BeforeValidator(parse_time, json_schema_input_type=str)] | None = Field(
        default=None,
        description="When it stops working: the start of a day, or a time. In UTC unless it has an offset.",
    )
    requests_per_minute: _Limit | None = Field(
        default=None, description="Rate limit, with bursts of up to a minute's worth. Default: no limit."
    )
    tokens_per_minute: _Limit | None = Field(default=None, description="The same, for prompt and output tokens.")
    tokens_per_day: _Limit | None = Field(default=None, description="A budget for each UTC day.")
    tokens_per_month: _Limit | None = Field(default=None, description="A budget for each UTC month.")
    concurrency: _Limit | None = Field(default=None, description="Maximum requests in flight. Default: no limit.")
    weight: float = Field(default=1, ge=0.001, le=1000, description="Its relative share of a saturated model.")
    batch: bool = Field(default=False, description="Its requests wait behind those of every key that is not batch.")
    cache_group: Name | None = Field(
        default=None, description="Keys in one group share the engines' prefix and media caches. Default: its own."
    )

    @property
    def digests(self) -> list[bytes]:
        return [bytes.fromhex(each.removeprefix(_HASH_PREFIX)) for each in (*self.hash, *map(hash_of, self.key))]

    @property
    def expired(self) -> bool:
        return bool(self.expires and self.expires <= datetime.now(UTC))

    @model_validator(mode="after")
    def _require_a_secret(self) -> Self:
        if not self.key and not self.hash:
            raise key_error("key", "it needs a 'key' or a 'hash'")
        return self

    @model_validator(mode="before")
    @classmethod
    def _reject_blank_models(cls, data: Any) -> Any:
        # Elsewhere a blank counts as absent. Here, commenting out the last model would allow all of them.
        if isinstance(data, dict) and data.get("models", ()) is None:
            raise key_error("models", "'models' is blank. List some, write [] for none, or remove it to allow all")
        return data


def _expand_bare_key(entry: Any) -> Any:
    return entry if isinstance(entry, dict | KeyConfig) else {"key": entry}


_KeyEntry = Annotated[KeyConfig, BeforeValidator(_expand_bare_key, json_schema_input_type=KeyConfig | str | list[str])]


class KeysFile(Document):
    has_secrets: ClassVar[bool] = True

    keys: dict[Name, _KeyEntry] = Field(
        default_factory=dict,
        description="API keys, by name. An entry may be a bare secret, which has every model and no limits.",
    )
