"""Reads a checkpoint's config files and shard headers, from a folder or from the hub."""

import json
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from serving.errors import UsageError
from serving.preflight.checkpoints.headers import MAX_HEADER_BYTES, REDOWNLOAD, Tensor, read_header
from serving.preflight.checkpoints.hub import Repository, downloaded_copy
from serving.preflight.checkpoints.hub_cache import HubCache
from serving.preflight.checkpoints.stored_layers import StoredLayers
from serving.preflight.report import Finding, FindingError

_INDEXES = {"model.safetensors.index.json": "", "consolidated.safetensors.index.json": "consolidated"}
_CONFIG_FILES = re.compile(r"\.(json|jinja|txt|tiktoken|spm|bpe|codes|vocab|model(\.v\w+)?)$")
_ADAPTER = "adapter_model.safetensors"
_NUMBERED_SHARD = re.compile(r"(?P<stem>.*-)(?P<number>\d+)(?P<tail>-of-(?P<count>\d{1,5})\.safetensors)")
# In vLLM's lookup order.
_QUANTIZATION_PATHS = (
    ("config.json", "quantization_config"),
    ("config.json", "text_config", "quantization_config"),
    ("config.json", "compression_config"),
    ("hf_quant_config.json", "quantization"),
)
_TOKENIZER = re.compile(r"tokenizer|vocab|tekken|tiktoken|spiece")
_SAMPLE_BYTES = 1024
_MAX_CONCURRENT_REQUESTS = 16


@dataclass
class Checkpoint:
    """A checkpoint's metadata.

    `folder` is what the dry load reads. For a hub repository it holds the small files and each shard's header.
    `quantization_at` is the file name and key path of the quantization config. `missing_tensors` are in the index but
    in no shard. `is_header_only` means that there is no tokenizer and the weights are zeros or absent: the checkpoint
    was made to be checked, not served.
    """

    folder: Path
    quantization: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    quantization_at: tuple[str, ...] = ()
    shards: list[str] = field(default_factory=list)
    missing_tensors: list[str] = field(default_factory=list)
    name: str = ""
    has_tokenizer: bool = True
    is_header_only: bool = False

    @cached_property
    def layers(self) -> StoredLayers:
        return StoredLayers(self.tensors)

    @cached_property
    def lacks_mtp_layer(self) -> bool:
        """Whether the config declares an MTP layer that has no tensors. Transformers saves fine-tunes that way."""
        markers = ("mtp", f"layers.{self.config.get('num_hidden_layers')}.")
        declared = bool(self.tensors and self.config.get("num_nextn_predict_layers"))
        return declared and not any(marker in name for name in self.tensors for marker in markers)

    def read_config(self) -> None:
        files = {name: _read_json(self.folder / name) for name in ("config.json", "hf_quant_config.json")}
        self.config = files["config.json"]
        for key_path in _QUANTIZATION_PATHS:
            found: Any = files
            for key in key_path:
                found = found.get(key) if isinstance(found, dict) else None
            if isinstance(found, dict):
                self.quantization, self.quantization_at = found, key_path
                return


class _Folder:
    def __init__(self, path: Path) -> None:
        self.name, self.path = str(path), path
        try:
            # is_file() skips dangling symlinks into a download cache.
            self.files = [file.name for file in path.iterdir() if file.is_file()] if path.is_dir() else [path.name]
        except OSError as error:
            raise _unreadable(error) from None

    def read(self, file: str, start: int, length: int) -> tuple[bytes, int]:
        try:
            with (self.path / file).open("rb") as opened:
                opened.seek(start)
                return opened.read(length), opened.seek(0, 2)
        except OSError as error:
            raise _unreadable(error) from None


def is_local(reference: str) -> bool:
    return reference.startswith(("/", ".", "~")) or (bool(reference) and os.access(reference, os.F_OK))


def open_checkpoint(
    reference: str,
    revision: str | None,
    scratch: Path,
    *,
    with_code: bool = False,
    with_weights: bool = True,
    progress: Callable[[str], None] | None = None,
) -> Checkpoint:
    source, checkpoint = _open(reference, revision, scratch, progress)
    if with_weights:
        _require_safetensors(source)
    if not {"config.json", "params.json"} & set(source.files):
        remedy = "Name the folder that holds it and the weights."
        if "adapter_config.json" in source.files:
            remedy = "This is a LoRA adapter. Name its base model, and add `-- --enable-lora --lora-modules NAME=PATH`."
        raise FindingError("config", f"{source.name} has no config.json.", remedy)
    _fetch_config_files(source, checkpoint.folder, with_code)
    checkpoint.read_config()
    if with_weights:
        checkpoint.shards, listed = _shards(checkpoint, source.files)
        _fetch_headers(source, checkpoint)
        checkpoint.missing_tensors = [name for name in listed if name not in checkpoint.tensors]
    if not checkpoint.has_tokenizer and not checkpoint.findings:
        checkpoint.is_header_only = _has_zero_weights(source, checkpoint)
    return checkpoint


def open_auxiliary(
    reference: str, revision: str | None, scratch: Path, *, with_code: bool, progress: Callable[[str], None]
) -> Checkpoint:
    """Opens a tokenizer or LoRA adapter that a flag names."""
    source, auxiliary = _open(reference, revision, scratch, progress)
    _fetch_config_files(source, auxiliary.folder, with_code)
    if "adapter_config.json" in source.files:
        _read_json(auxiliary.folder / "adapter_config.json")
        if _ADAPTER not in source.files:
            _require_safetensors(source)
        auxiliary.shards = [_ADAPTER] if _ADAPTER in source.files else []
        _fetch_headers(source, auxiliary)
    return auxiliary


def _open(
    reference: str, revision: str | None, scratch: Path, progress: Callable[[str], None] | None
) -> tuple[_Folder | Repository, Checkpoint]:
    source, notes = _source(reference, revision, progress)
    folder = source.path if isinstance(source, _Folder) else scratch / reference
    return source, Checkpoint(
        folder, notes=notes, name=reference, has_tokenizer=any(map(_TOKENIZER.search, source.files))
    )


def _has_zero_weights(source: _Folder | Repository, checkpoint: Checkpoint) -> bool:
    """Whether the first shard ends in zeros, as one generated from only a header does."""
    for shard in checkpoint.shards[:1]:
        size = source.read(shard, 0, 8)[1]
        length = min(_SAMPLE_BYTES, size // 2)
        return not any(source.read(shard, size - length, length)[0])
    return True


def _fetch_config_files(source: _Folder | Repository, folder: Path, with_code: bool) -> None:
    if isinstance(source, Repository):
        folder.mkdir(parents=True, exist_ok=True)
        small = [file for file in source.files if _CONFIG_FILES.search(file) or (with_code and file.endswith(".py"))]
        _for_each(small, lambda file: _write(folder / file, source.read(file, 0, MAX_HEADER_BYTES)[0]))


def _fetch_headers(source: _Folder | Repository, checkpoint: Checkpoint) -> None:
    def fetch(file: str) -> None:
        try:
            content, tensors = read_header(file, source.read)
        except FindingError as error:
            if error.finding.severity != "fault":
                raise
            checkpoint.findings.append(error.finding)
        else:
            if isinstance(source, Repository):
                _write(checkpoint.folder / file, content)
            checkpoint.tensors.update(tensors)

    _for_each(checkpoint.shards, fetch)
    checkpoint.findings.sort(key=lambda finding: finding.message)


def _for_each(files: list[str], fetch: Callable[[str], None]) -> None:
    pool = ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS)
    try:
        list(pool.map(fetch, files))
    finally:
        pool.shutdown(cancel_futures=True)


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def _source(
    reference: str, revision: str | None, progress: Callable[[str], None] | None
) -> tuple[_Folder | Repository, list[str]]:
    if re.search(r"\.gguf$|-GGUF:\w+$", reference, re.IGNORECASE):
        raise _not_safetensors(reference, "GGUF")
    if "://" in reference:
        remedy = "Give a hub id such as org/name, or a folder."
        raise FindingError("format", f"The check cannot read {reference}.", remedy, "unknown")
    if is_local(reference):
        path = Path(reference).expanduser().absolute()
        if not path.exists():
            raise UsageError(f"The checkpoint folder {reference} does not exist.")
        if path.is_file() and path.suffix in (".json", ".safetensors"):
            raise UsageError(f"{reference} is a file. Name the folder that holds it.")
        return _Folder(path), []
    try:
        repository = Repository(reference, revision, progress=progress)
        return repository, [f"{reference} was checked at commit {repository.commit}."]
    except FindingError as error:
        if error.finding.kind != "network":
            raise
        if copy := downloaded_copy(reference, revision):
            return _Folder(copy), [f"The hub cannot be reached, so the copy in {copy} was checked."]
        if not HubCache(reference).listing(revision):
            raise
        note = f"The hub cannot be reached, so {reference} was checked from the cache of an earlier check."
        return Repository(reference, revision, offline=True), [note]


def _require_safetensors(source: _Folder | Repository) -> None:
    suffixes = {Path(file).suffix for file in source.files if "/" not in file}
    if ".safetensors" in suffixes or _INDEXES.keys() & set(source.files):
        return
    if any(file.endswith(".gguf") for file in source.files):
        raise _not_safetensors(source.name, "GGUF")
    if pickled := suffixes & {".bin", ".pt", ".pth"}:
        raise _not_safetensors(source.name, f"PyTorch {min(pickled)}")
    remedy = "Finish its download. To check the settings alone, add `-- --load-format dummy`."
    raise FindingError("shard", f"{source.name} has no .safetensors file.", remedy)


def _shards(checkpoint: Checkpoint, files: list[str]) -> tuple[list[str], list[str]]:
    """Returns the shards that vLLM would read and their indexed tensors. Adds a finding for each missing shard."""
    present = {file for file in files if file.endswith(".safetensors") and "/" not in file}
    shard_sets: list[set[str]] = []
    listed: dict[str, Any] = {}
    for index, prefix in _INDEXES.items():
        shard_set = {file for file in present if file.startswith("consolidated") == bool(prefix)}
        if index in files:
            weight_map = _read_json(checkpoint.folder / index).get("weight_map")
            if not isinstance(weight_map, dict) or not weight_map:
                raise FindingError("shard", f"{index} has no weight_map.", REDOWNLOAD)
            shard_set = set(map(str, weight_map.values()))
            listed |= weight_map
        elif numbered := next(filter(None, map(_NUMBERED_SHARD.fullmatch, sorted(shard_set))), None):
            first = 0 if int(numbered["number"]) == 0 else 1
            numbers = (str(first + n).zfill(len(numbered["number"])) for n in range(int(numbered["count"])))
            shard_set |= {f"{numbered['stem']}{number}{numbered['tail']}" for number in numbers}
        shard_sets.append(shard_set)
    # Mistral publishes both sets of shards, and either is enough.
    wanted = set().union(*([shard_set for shard_set in shard_sets if shard_set & set(files)] or shard_sets))
    for file in sorted(wanted - set(files)):
        checkpoint.findings.append(
            Finding(kind="shard", message=f"The shard {file} is missing.", remedy="Download it.")
        )
    return sorted(wanted & set(files)), [name for name, file in listed.items() if str(file) in wanted]


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    except OSError as error:
        raise _unreadable(error) from None
    except (ValueError, RecursionError) as error:
        raise FindingError(
            "config", f"{path.name} is not valid JSON: {error}.", "Correct it, or download it again."
        ) from None
    if not isinstance(content, dict):
        raise FindingError("config", f"{path.name} is not a JSON object.", "Correct it, or download it again.")
    return content


def _not_safetensors(name: str, storage: str) -> FindingError:
    message = f"{name} holds {storage} weights, and the check reads only safetensors."
    return FindingError("format", message, "Use a safetensors copy of the model.", "unknown")


def _unreadable(error: OSError) -> FindingError:
    message = f"Cannot read {error.filename}: {error.strerror}."
    return FindingError("access", message, "Run the check as a user who may read the checkpoint.", "unknown")
