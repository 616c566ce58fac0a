"""Where the shipped configs and patches are, in the wheel or a checkout, and where Patchbay keeps its own files."""

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
DATA = PACKAGE / "_data" if (PACKAGE / "_data").is_dir() else PACKAGE.parent
CONFIGS = DATA / "configs"
PATCHES = DATA / "patches"


def home() -> Path:
    """Return the folder for engines, logs and caches."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("PATCHBAY_HOME") or f"{cache}/patchbay").expanduser().absolute()


def data_home() -> Path:
    """Return the folder for data that cannot be rebuilt, such as the ledger."""
    share = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    chosen = os.environ.get("PATCHBAY_DATA") or os.environ.get("PATCHBAY_HOME")
    return Path(chosen or f"{share}/patchbay").expanduser().absolute()
