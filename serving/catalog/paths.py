"""Where the shipped configs and patches are: inside the wheel, or beside the package in a checkout."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
DATA = PACKAGE / "_data" if (PACKAGE / "_data").is_dir() else PACKAGE.parent
CONFIGS = DATA / "configs"
PATCHES = DATA / "patches"
