"""The folder of built environments. Builds are atomic: an environment is either complete or absent."""

import fcntl
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from serving.catalog.paths import home
from serving.errors import EngineError

_UNFINISHED = ".unfinished"


def engines_folder() -> Path:
    return home() / "engines"


def build_once(name: str, build: Callable[[Path], None], report: Callable[[str], None]) -> Path:
    """Return the environment `name`, first building it under another name if it does not exist."""
    target = engines_folder() / name
    if is_usable(target):
        return target
    try:
        with _locked(target, report):
            if not is_usable(target):
                unfinished = target.with_name(name + _UNFINISHED)
                for leftover in (unfinished, target):
                    shutil.rmtree(leftover, ignore_errors=True)
                build(unfinished)
                unfinished.rename(target)
    except OSError as error:
        raise EngineError(f"Cannot build {target}: {error}. PATCHBAY_HOME chooses another place.") from None
    return target


def is_usable(environment: Path) -> bool:
    # The link dangles once the Python that the environment was built on is removed.
    return (environment / "bin" / "python").exists()


def remove(environment: Path) -> None:
    """Delete an environment, such that an interruption cannot leave half of one under its name."""
    target = environment.with_name(environment.name.removesuffix(_UNFINISHED))
    unfinished = target.with_name(target.name + _UNFINISHED)
    with _locked(target, lambda _: None):
        shutil.rmtree(unfinished, ignore_errors=True)
        if environment == target and target.exists():
            shutil.rmtree(target.rename(unfinished))


def in_use(environment: Path) -> bool:
    """Whether a process on this host was started from the environment."""
    for command_line in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if bytes(environment) + b"/" in command_line.read_bytes():
                return True
        except OSError:
            continue
    return False


@contextmanager
def _locked(target: Path, report: Callable[[str], None]) -> Iterator[None]:
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.with_name(f".{target.name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            report("Waiting for another patchbay that is building the same engine.")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
