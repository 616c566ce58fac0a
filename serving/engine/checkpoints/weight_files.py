"""Selects the files of a checkpoint that vLLM's loaders read, from their names."""

from collections.abc import Callable, Collection
from fnmatch import fnmatchcase

_SAFETENSORS, _MISTRAL = "*.safetensors", "consolidated*.safetensors"
_WEIGHTS = (_SAFETENSORS, "*.bin", "*.pt")
# By --load-format. The loader takes the first pattern that has files. Other formats read safetensors.
_PATTERNS = {"hf": _WEIGHTS, "mistral": (_MISTRAL,), "pt": ("*.pt",), "npcache": ("*.bin", "*.pt"), "dummy": ()}
_INDEXES = {_SAFETENSORS: "model.safetensors.index.json", _MISTRAL: "consolidated.safetensors.index.json"}
_TRAINING_STATE = ("training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt")
# Heads that some architectures load by name, beside the main weights.
_SECONDARY = ("sparse_linear.pt", "colbert_linear.pt", "readout.safetensors", "joint_head.safetensors")
_NEVER_READ = ("*.gguf", "*.onnx", "*.onnx_data", "*.h5", "*.msgpack", "*.ot", "*.pth", "*.tflite", "original/*")

ReadIndex = Callable[[str], Collection[str]]
"""Returns the shards that an index file lists."""


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def weight_files(names: Collection[str], load_format: str, read_index: ReadIndex) -> list[str]:
    candidates = [name for name in names if "/" not in name and name not in (*_TRAINING_STATE, *_SECONDARY)]
    if load_format == "auto":
        load_format = "mistral" if any(fnmatchcase(name, _MISTRAL) for name in candidates) else "hf"
    for pattern in _PATTERNS.get(load_format, (_SAFETENSORS,)):
        listed = read_index(index) if (index := _INDEXES.get(pattern, "")) in names else ()
        found = [name for name in names if name in listed] or [n for n in candidates if fnmatchcase(n, pattern)]
        if found:
            return found
    return []


def needed_files(names: Collection[str], weights: Collection[str] | None = None, *, drafts: bool = False) -> list[str]:
    """Return all files except unused copies of the weights. `drafts` keeps subfolder models, which may be drafts."""
    chosen = weight_files(names, "auto", lambda _: ()) if weights is None else weights
    # Sentence Transformers keeps its dense layers in subfolders too.
    has_submodels = drafts or "modules.json" in names

    def is_submodel(name: str) -> bool:
        folder = name.rpartition("/")[0]
        return (has_submodels and f"{folder}/config.json" in names) if folder else name in _SECONDARY

    def is_needed(name: str) -> bool:
        return not _matches(name, _NEVER_READ) and (
            not _matches(name, _WEIGHTS) or (bool(chosen) and is_submodel(name))
        )

    return [name for name in names if name in chosen or is_needed(name)]
