"""Builds engine environments.

A stock environment is installed from a lock file. The patched one is a hard-linked copy of it, so a changed
patch costs seconds and no disk. Each is named by a digest of its inputs, so a change builds a new one and never
touches a running engine.
"""

import contextlib
import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from serving.catalog.paths import home
from serving.catalog.pin import Variant, current_pin
from serving.environments import store
from serving.environments.plugin_install import install_plugins, plugin_files
from serving.errors import EngineError, UsageError
from serving.patching.applier import apply_patches, pending_changes, pinned_upstreams
from serving.patching.installation import find_installation
from serving.patching.series import listed_files

ENGINE_PYTHON = "PATCHBAY_ENGINE_PYTHON"
_NOT_INSTALLED = "The engine could not be installed; uv gives the cause above. Run this again to resume."

ReportProgress = Callable[[str], None]


def _to_stderr(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def engine_python(
    variant: Variant = "text", *, vllm: str | None = None, stock: bool = False, report: ReportProgress = _to_stderr
) -> Path:
    """Return the engine's interpreter, building it if needed. PATCHBAY_ENGINE_PYTHON replaces the patched engine."""
    if not stock and (chosen := external_python()):
        _require_patched(chosen, variant, vllm)
        return chosen
    vllm = current_pin().vllm_for(variant, vllm)
    if stock:
        return _python_of(_stock_environment(variant, vllm, report))

    def build(target: Path) -> None:
        source = _stock_environment(variant, vllm, report)
        report(f"Patching the {variant} engine.")
        shutil.copytree(source, target, symlinks=True, copy_function=_link_or_copy)
        apply_patches(_python_of(target))
        install_plugins(next(target.glob("lib/python*/site-packages")))

    return _python_of(store.build_once(environment_name(variant, vllm=vllm), build, report))


def release_python(requirements: Sequence[str], report: ReportProgress = _to_stderr) -> Path:
    """Return the interpreter of an unpatched, unlocked environment, for inspecting other upstream releases."""

    def build(target: Path) -> None:
        report(f"Installing {' '.join(requirements)}.")
        _create(target, ["install", "--", *requirements])

    name = f"release-{_digest(requirement.encode() for requirement in requirements)}"
    return _python_of(store.build_once(name, build, report))


def tool_python(lock: Path, report: ReportProgress = _to_stderr) -> Path:
    """Return the interpreter of a tool that only some commands need, installing it from `lock` on first use."""

    def build(target: Path) -> None:
        report(f"Installing {lock.stem} under {home()}, once.")
        _create(target, ["sync", str(lock)], bytecode=False)

    return _python_of(store.build_once(f"{lock.stem}-{_digest(_lock_inputs(lock))}", build, report))


def locked_python(variant: Variant, vllm: str, lock: Path, report: ReportProgress = _to_stderr) -> Path:
    """Return the interpreter of a stock engine, from a lock file that is not pinned yet."""
    return _python_of(_stock_environment(variant, vllm, report, lock))


def compile_lock(requirements: Path, lock: Path) -> None:
    options = ["--quiet", "--universal", "--python-version", "3.11", "--no-header", "--no-annotate"]
    # It would overwrite the cv2 module of vLLM's headless build with one that needs libGL.
    options += ["--no-emit-package", "opencv-python"]
    failure = f"{requirements.read_text().split()[0]} could not be locked; uv gives the cause above."
    _uv("pip", "compile", *options, str(requirements), "--output-file", str(lock), failure=failure)


def external_python() -> Path | None:
    """Return the interpreter that PATCHBAY_ENGINE_PYTHON names, if it is set."""
    if not (chosen := os.environ.get(ENGINE_PYTHON)):
        return None
    if not (found := shutil.which(Path(chosen).expanduser())):
        raise UsageError(f"{ENGINE_PYTHON} names '{chosen}', which is not a program.")
    # Not resolved, because a virtual environment's python is a symlink to the base interpreter.
    return Path(found).absolute()


def external_vllm() -> str | None:
    """Return the vLLM version in PATCHBAY_ENGINE_PYTHON, if that is set."""
    python = external_python()
    return pinned_upstreams(python)[0][0].version if python else None


def is_installed(variant: Variant, vllm: str | None = None) -> bool:
    """Whether the engine is available without a download."""
    return store.is_usable(store.engines_folder() / environment_name(variant, vllm=vllm, stock=True))


def environment_name(variant: Variant, *, vllm: str | None = None, stock: bool = False) -> str:
    pin = current_pin()
    vllm = pin.vllm_for(variant, vllm)
    inputs = _lock_inputs(pin.lock_file(variant, vllm))
    if stock:
        return f"{variant}-stock-{vllm}-{_digest(inputs)}"
    for upstream in pin.upstreams(variant, vllm):
        patches = (upstream.patch_folder / name for name in listed_files(upstream.patch_folder))
        inputs += [path.read_bytes() if path.is_file() else bytes(path) for path in patches]
    for name, content in plugin_files().items():
        inputs += [name.encode(), content]
    return f"{variant}-{vllm}-{_digest(inputs)}"


def prune() -> list[Path]:
    """Remove the environments that this release would not use and that nothing is running from."""
    current = {
        environment_name(variant, vllm=vllm, stock=stock)
        for variant, vllm in current_pin().engines()
        for stock in (True, False)
    }
    folders = sorted(store.engines_folder().glob("[!.]*"))
    stale = [folder for folder in folders if folder.name not in current and not store.in_use(folder)]
    for folder in stale:
        store.remove(folder)
    return stale


def _lock_inputs(lock: Path) -> list[bytes]:
    return [lock.read_bytes(), sys.implementation.cache_tag.encode(), platform.machine().encode()]


def _stock_environment(variant: Variant, vllm: str, report: ReportProgress, lock: Path | None = None) -> Path:
    lock = lock or current_pin().lock_file(variant, vllm)

    def build(target: Path) -> None:
        report(f"Installing vLLM {vllm} ({variant}) under {home()}: about 8 GB, once.")
        _create(target, ["sync", str(lock)])

    return store.build_once(f"{variant}-stock-{vllm}-{_digest(_lock_inputs(lock))}", build, report)


def _create(target: Path, pip_arguments: list[str], *, bytecode: bool = True) -> None:
    verb, *rest = pip_arguments
    # Relocatable, because the folder is renamed when complete. Bytecode cuts every start to a third.
    _uv("venv", "--quiet", "--no-project", "--relocatable", "--python", sys.executable, str(target))
    _uv("pip", verb, "--python", str(_python_of(target)), *rest)
    if bytecode:
        _reuse_bytecode(target)
        _uv("pip", verb, "--quiet", "--compile-bytecode", "--python", str(_python_of(target)), *rest)


def _reuse_bytecode(target: Path) -> None:
    """Hard-link the bytecode that other engines have compiled for source files that they share with this one."""
    others = [other for other in store.engines_folder().glob("*-stock-*") if other != target]
    for source in target.glob("lib/**/*.py") if others else ():
        path = source.relative_to(target)
        compiled = importlib.util.cache_from_source(str(path))
        for other in others:
            with contextlib.suppress(OSError):
                if source.samefile(other / path):
                    (target / compiled).parent.mkdir(exist_ok=True)
                    (target / compiled).hardlink_to(other / compiled)
                    break


def _uv(*arguments: str, failure: str = _NOT_INSTALLED) -> None:
    # Imported late: a host that brings its own engine may lack uv.
    from uv import find_uv_bin

    with subprocess.Popen([find_uv_bin(), *arguments], stderr=subprocess.PIPE, text=True) as uv:
        assert uv.stderr is not None
        # Forward uv's progress, but not its final list of about two hundred packages.
        sys.stderr.writelines(line for line in uv.stderr if not line.startswith(" + "))
    if uv.returncode:
        raise EngineError(failure)


def _require_patched(python: Path, variant: Variant, vllm: str | None) -> None:
    if variant == "omni" and not find_installation(python, "vllm-omni"):
        raise EngineError(f"This needs vllm-omni, which {python} lacks. Use an omni image, or unset {ENGINE_PYTHON}.")
    if vllm and (installed := pinned_upstreams(python)[0][0].version) != vllm:
        raise EngineError(
            f"This needs vLLM {vllm}, and {python} has {installed}. Use an image of vLLM {vllm}, "
            f"or unset {ENGINE_PYTHON}."
        )
    if missing := sorted({name for change in pending_changes(python) for name in change.patches}):
        raise EngineError(
            f"The vLLM in {python} lacks these patches and may answer wrongly: {', '.join(missing)}. "
            f"Run `patchbay patches apply`, or unset {ENGINE_PYTHON}."
        )


def _python_of(environment: Path) -> Path:
    return environment / "bin" / "python"


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:12]
