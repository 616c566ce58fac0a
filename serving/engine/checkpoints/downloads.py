"""Downloads a checkpoint into the hub cache before its engine starts."""

import glob
import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import msgspec
from huggingface_hub import RepoFile

from serving.engine.checkpoints.hub import Hub, explaining_failures
from serving.engine.checkpoints.revisions import current_commit
from serving.engine.checkpoints.weight_files import needed_files, weight_files
from serving.errors import EngineError, UsageError


@dataclass(frozen=True)
class LoadOptions:
    """How an engine loads a repository, which decides the files that it needs."""

    load_format: str = "auto"
    drafts: bool = False
    everything: bool = False


NO_WEIGHTS = LoadOptions("dummy")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class Download:
    """The files of a checkpoint that are not in the cache yet. None are missing from a local folder.

    The constructor raises if the checkpoint cannot be listed or has no usable weights.
    """

    def __init__(
        self, checkpoint: str, revision: str | None, options: LoadOptions | None = None, hub: Hub | None = None
    ) -> None:
        self.checkpoint, self.hub, options = checkpoint, hub or Hub(), options or LoadOptions()
        self._folder, self._commit = Path(checkpoint).expanduser(), ""
        if self._folder.is_dir():
            files = (file for file in self._folder.rglob("*") if file.is_file())
            sizes = {str(file.relative_to(self._folder)): file.stat().st_size for file in files}
        elif checkpoint.startswith(("/", ".", "~")):
            raise UsageError(f"{checkpoint} is not a folder.")
        else:
            self._commit = current_commit(checkpoint, revision, self.hub)
            self._folder = self.hub.snapshot(checkpoint, self._commit)
            sizes = self._list()
        weights = weight_files(sizes, options.load_format, self._read_index)
        if not weights and options.load_format != "dummy" and not options.everything:
            raise EngineError(
                f"{checkpoint} has no weights that vLLM reads with --load-format {options.load_format}. "
                "Choose one in safetensors, not GGUF."
            )
        names = sizes if options.everything else needed_files(sizes, weights, drafts=options.drafts)
        self._missing = [name for name in names if not (self._folder / name).exists()]
        self.weight_bytes = sum(sizes[name] for name in weights)
        self.missing_bytes = sum(sizes[name] for name in self._missing)

    def _list(self) -> dict[str, int]:
        if self.hub.offline:
            raise EngineError(f"{self.checkpoint} cannot be fetched, since HF_HUB_OFFLINE is set.")
        with explaining_failures(self.checkpoint, self._commit):
            entries = self.hub.api.list_repo_tree(self.checkpoint, revision=self._commit, recursive=True)
            return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}

    def _read_index(self, name: str) -> set[str]:
        with explaining_failures(self.checkpoint, self._commit):
            file = self.hub.file(self.checkpoint, self._commit, name) if self._commit else self._folder / name
            try:
                return set(msgspec.json.decode(file.read_bytes(), type=_Index).weight_map.values())
            except msgspec.DecodeError as error:
                raise EngineError(f"{name} of {self.checkpoint} cannot be read: {error}.") from None

    def run(self, say: Callable[[str], None]) -> Path:
        """Download the missing files with a progress bar, and return the folder. A rerun skips finished files."""
        if self._missing:
            say(f"Downloading {self.missing_bytes / 1e9:.2f} GB of {self.checkpoint}.")
            patterns = [glob.escape(name) for name in self._missing]
            with explaining_failures(self.checkpoint, self._commit, " Run this again to resume."):
                self.hub.api.snapshot_download(
                    self.checkpoint, revision=self._commit, allow_patterns=patterns, cache_dir=self.hub.cache
                )
        return self._folder


def check_disk(downloads: Collection[Download]) -> None:
    """Raise EngineError if a cache's disk has too little free space for these downloads."""
    for cache in {each.hub.cache.absolute() for each in downloads}:
        own = [each for each in downloads if each.hub.cache.absolute() == cache and each.missing_bytes]
        free = shutil.disk_usage(next(folder for folder in (cache, *cache.parents) if folder.exists())).free
        if (needed := sum(each.missing_bytes for each in own)) > free:
            raise EngineError(
                f"{needed / 1e9:.2f} GB of {' and '.join(each.checkpoint for each in own)} are still to be downloaded, "
                f"and {cache} has {free / 1e9:.2f} GB free. Free some space, or set HF_HUB_CACHE to another folder."
            )


def download_snapshot(repository: str, commit: str, options: LoadOptions, hub: Hub, say: Callable[[str], None]) -> Path:
    """Download one commit and return its folder. If the hub is unreachable, use the cached snapshot, as vLLM does."""
    try:
        download = Download(repository, commit, options, hub)
    except EngineError:
        if (cached := hub.snapshot(repository, commit)).is_dir():
            return cached
        raise
    check_disk([download])
    return download.run(say)


def weight_bytes(checkpoint: str, revision: str | None) -> int | None:
    """Return the size of a checkpoint's weight files, or None if it cannot be found out."""
    try:
        return Download(checkpoint, revision).weight_bytes
    except (EngineError, UsageError):
        return None
