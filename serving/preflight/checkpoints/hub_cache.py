"""Caches file listings and byte ranges from the hub, by commit, in the hub client's assets folder."""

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


class RepoListing(msgspec.Struct):
    commit: str | None
    files: list[str]


class HubCache:
    """A best-effort cache. A corrupt or unwritable entry only costs another request."""

    def __init__(self, repository: str) -> None:
        self._repository = repository

    def listing(self, revision: str | None) -> RepoListing | None:
        """Returns the last cached listing of a revision. A branch may have moved since."""
        return self._get(revision or constants.DEFAULT_REVISION, RepoListing)

    def save_listing(self, revision: str | None, listing: RepoListing) -> None:
        for name in {revision or constants.DEFAULT_REVISION, listing.commit} if listing.commit else ():
            self._put(name, listing)

    def byte_range(self, key: object, fetch: Callable[[], tuple[bytes, int]]) -> tuple[bytes, int]:
        if not (byte_range := self._get(key, tuple[bytes, int])):
            self._put(key, byte_range := fetch())
        return byte_range

    def _path(self, key: object) -> Path:
        folder = cached_assets_path("patchbay", self._repository, _FORMAT, assets_dir=constants.HF_ASSETS_CACHE)
        return folder / hashlib.sha256(msgspec.json.encode([constants.ENDPOINT, key])).hexdigest()

    def _get(self, key: object, kind: type[T]) -> T | None:
        with suppress(OSError, ValueError, msgspec.DecodeError):
            return msgspec.msgpack.decode(self._path(key).read_bytes(), type=kind)
        return None

    def _put(self, key: object, value: object) -> None:
        with suppress(OSError, ValueError):
            path = self._path(key)
            with tempfile.TemporaryDirectory(dir=path.parent) as staging:
                Path(staging, path.name).write_bytes(msgspec.msgpack.encode(value))
                Path(staging, path.name).rename(path)
