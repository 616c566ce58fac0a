"""What checks have read from the hub, kept by commit in the hub client's folder for other libraries' files."""

import hashlib
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from huggingface_hub import cached_assets_path, constants

T = TypeVar("T")

_FORMAT = "headers-1"


class Listing(msgspec.Struct):
    commit: str | None
    files: list[str]


class HubCache:
    """An entry that is damaged, or cannot be written, only costs a request."""

    def __init__(self, repository: str) -> None:
        self._repository = repository

    def listing(self, revision: str | None) -> Listing | None:
        """As the revision last was. A branch may have moved since."""
        return self._get(revision or constants.DEFAULT_REVISION, Listing)

    def keep_listing(self, revision: str | None, listing: Listing) -> None:
        for name in {revision or constants.DEFAULT_REVISION, listing.commit} if listing.commit else ():
            self._keep(name, listing)

    def part(self, key: object, fetch: Callable[[], tuple[bytes, int]]) -> tuple[bytes, int]:
        if not (part := self._get(key, tuple[bytes, int])):
            self._keep(key, part := fetch())
        return part

    def _path(self, key: object) -> Path:
        folder = cached_assets_path("patchbay", self._repository, _FORMAT, assets_dir=constants.HF_ASSETS_CACHE)
        return folder / hashlib.sha256(msgspec.json.encode([constants.ENDPOINT, key])).hexdigest()

    def _get(self, key: object, kind: type[T]) -> T | None:
        with suppress(OSError, ValueError, msgspec.DecodeError):
            return msgspec.msgpack.decode(self._path(key).read_bytes(), type=kind)
        return None

    def _keep(self, key: object, value: object) -> None:
        with suppress(OSError, ValueError):
            path = self._path(key)
            with tempfile.TemporaryDirectory(dir=path.parent) as unfinished:
                Path(unfinished, path.name).write_bytes(msgspec.msgpack.encode(value))
                Path(unfinished, path.name).rename(path)
