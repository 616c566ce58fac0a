"""A checkpoint's settings and headers, from a folder or from the hub."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from serving.errors import UsageError
from serving.preflight.headers import FETCH_AGAIN, LARGEST_HEADER, Tensor, read_header
from serving.preflight.hub import Repository, downloaded_copy
from serving.preflight.report import Finding, FindingError

_INDEXES = {"model.safetensors.index.json": "", "consolidated.safetensors.index.json": "consolidated"}
_SETTINGS = (".json", ".jinja", ".txt", ".tiktoken", "tokenizer.model", "spiece.model")
_NUMBERED_SHARD = re.compile(r"(?P<stem>.*-)(?P<number>\d+)(?P<tail>-of-(?P<count>\d{1,5})\.safetensors)")
_TOKENIZER = re.compile(r"tokenizer|vocab|tekken|tiktoken|spiece")
_REQUESTS_AT_ONCE = 16


@dataclass
class Checkpoint:
    """`folder` is what the dry load reads. For a repository it holds the small files, and each shard's header."""

    folder: Path
    quantization: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class _Folder:
    def __init__(self, path: Path) -> None:
        self.name, self.path = str(path), path
        try:
            # A link into a download cache may dangle.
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
    reference: str, revision: str | None, scratch: Path, *, with_code: bool = False, with_weights: bool = True
) -> Checkpoint:
    source, notes = _source(reference, revision)
    checkpoint = Checkpoint(source.path if isinstance(source, _Folder) else scratch / reference, notes=notes)
    if with_weights:
        _require_safetensors(source)
    if not {"config.json", "params.json"} & set(source.files):
        raise FindingError(
            "config", f"{source.name} has no config.json.", "Name the folder that holds it and the weights."
        )

    def keep(file: str, content: bytes) -> None:
        if isinstance(source, Repository):
            (checkpoint.folder / file).parent.mkdir(parents=True, exist_ok=True)
            (checkpoint.folder / file).write_bytes(content)

    def fetch_header(file: str) -> None:
        try:
            content, tensors = read_header(file, source.read)
        except FindingError as error:
            if error.finding.severity != "fault":
                raise
            checkpoint.findings.append(error.finding)
        else:
            keep(file, content)
            checkpoint.tensors.update(tensors)

    pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
    try:
        if isinstance(source, Repository):
            small = [file for file in source.files if file.endswith((*_SETTINGS, ".py") if with_code else _SETTINGS)]
            list(pool.map(lambda file: keep(file, source.read(file, 0, LARGEST_HEADER)[0]), small))
        _read_settings(checkpoint)
        list(pool.map(fetch_header, _shards(checkpoint, source.files) if with_weights else []))
    finally:
        pool.shutdown(cancel_futures=True)
    checkpoint.findings.sort(key=lambda finding: finding.message)
    if not any(map(_TOKENIZER.search, source.files)):
        checkpoint.notes.append(f"{reference} has no tokenizer, so serving it needs --tokenizer.")
    return checkpoint


def _source(reference: str, revision: str | None) -> tuple[_Folder | Repository, list[str]]:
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
        return Repository(reference, revision), []
    except FindingError as error:
        if error.finding.kind == "network" and (copy := downloaded_copy(reference, revision)):
            return _Folder(copy), [f"The hub cannot be reached, so the copy in {copy} was checked."]
        raise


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


def _read_settings(checkpoint: Checkpoint) -> None:
    config = _read_json(checkpoint.folder / "config.json")
    beside = _read_json(checkpoint.folder / "hf_quant_config.json").get("quantization")
    text_config = config.get("text_config")
    nested = text_config.get("quantization_config") if isinstance(text_config, dict) else None
    found = (config.get("quantization_config"), nested, beside)
    checkpoint.quantization = next((settings for settings in found if isinstance(settings, dict)), {})


def _shards(checkpoint: Checkpoint, files: list[str]) -> list[str]:
    """The shards that vLLM would read. Those that are named but absent become findings."""
    present = {file for file in files if file.endswith(".safetensors") and "/" not in file}
    families: list[set[str]] = []
    for index, prefix in _INDEXES.items():
        family = {file for file in present if file.startswith("consolidated") == bool(prefix)}
        if index in files:
            weight_map = _read_json(checkpoint.folder / index).get("weight_map")
            if not isinstance(weight_map, dict) or not weight_map:
                raise FindingError("shard", f"{index} has no weight_map.", FETCH_AGAIN)
            family = set(map(str, weight_map.values()))
        elif numbered := next(filter(None, map(_NUMBERED_SHARD.fullmatch, sorted(family))), None):
            first = 0 if int(numbered["number"]) == 0 else 1
            numbers = (str(first + n).zfill(len(numbered["number"])) for n in range(int(numbered["count"])))
            family |= {f"{numbered['stem']}{number}{numbered['tail']}" for number in numbers}
        families.append(family)
    # Mistral publishes both families, and one is enough.
    wanted = set().union(*([family for family in families if family & set(files)] or families))
    for file in sorted(wanted - set(files)):
        checkpoint.findings.append(
            Finding(kind="shard", message=f"The shard {file} is missing.", remedy="Download it.")
        )
    return sorted(wanted & set(files))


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
