"""Installed in CI's Python, whose tests import vLLM or torch in a few hundred interpreters.

It collects less garbage, as Patchbay's launcher does, and reuses results that every such import would compute again.
Nothing changes outside an engine's environment, and the engines in containers run without it.
"""

# pathlib would slow down the thousands of reads below.
# ruff: noqa: PTH103, PTH105, PTH123

import atexit
import contextlib
import gc
import marshal
import os
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

_RESULTS = f"{sys.base_prefix}/import-results"


def _stored(key: str, compute: Callable[[], Any]) -> Any:
    """Return the result that any interpreter has stored under this key, or else compute and store it."""
    import hashlib

    path = f"{_RESULTS}/{hashlib.sha256(key.encode()).hexdigest()}"
    with contextlib.suppress(OSError, EOFError), open(path, "rb", buffering=0) as file:
        return marshal.loads(file.read())
    result = compute()
    with contextlib.suppress(OSError):
        os.makedirs(_RESULTS, exist_ok=True)
        with open(unfinished := f"{path}.{os.getpid()}", "wb") as file:
            marshal.dump(result, file)
        os.replace(unfinished, path)
    return result


def _reuse_dataclass_methods(dataclasses: Any) -> None:
    """Each dataclass compiles its methods from generated source."""

    def run(source: str, *scopes: Any) -> None:
        exec(_stored(source, lambda: compile(source, "<string>", "exec")), *scopes)

    dataclasses.exec = run


def _find_a_frames_module_by_name(inspect: Any) -> None:
    """Each custom op of torch asks for its caller's module, and `inspect` resolves every module's path to find it."""
    search = inspect.getmodule

    def getmodule(target: Any, _filename: str | None = None) -> Any:
        if isinstance(target, FrameType):
            module = sys.modules.get(target.f_globals.get("__name__", ""))
            if type(module) is ModuleType and vars(module).get("__file__") == target.f_code.co_filename:
                return module
        return search(target, _filename)

    inspect.getmodule = getmodule


def _reuse_model_index(import_utils: Any) -> None:
    """Transformers reads the source of every model to list its exports. An engine's folder is named by its contents."""
    scan = import_utils.define_import_structure

    def define_import_structure(module_path: object, **options: object) -> Any:
        if not str(module_path).startswith(sys.prefix):
            return scan(module_path, **options)
        return _stored(f"{module_path} {options}", lambda: scan(module_path, **options))

    import_utils.define_import_structure = define_import_structure


class _AfterImport:
    """An import hook that passes each of these modules to its function, once the module has run."""

    def __init__(self, changes: dict[str, Callable[[Any], None]]) -> None:
        self._changes = changes

    def find_spec(self, name: str, *_: object) -> Any:
        if not (change := self._changes.pop(name, None)):
            return None
        import importlib.util

        spec: Any = importlib.util.find_spec(name)
        if spec:
            run = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (run(module), change(module))
        return spec


if sys.prefix.split("/")[-2] == "engines":
    gc.set_threshold(100_000)
    # Python collects several times as it exits, and skips frozen objects.
    atexit.register(gc.freeze)
    changes = {
        "dataclasses": _reuse_dataclass_methods,
        "inspect": _find_a_frames_module_by_name,
        "transformers.utils.import_utils": _reuse_model_index,
    }
    sys.meta_path.insert(0, _AfterImport(changes))
