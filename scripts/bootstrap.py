"""Create the development environment and put uv in it, using nothing but the standard library."""

import importlib.util
import shutil
import subprocess
import sys
import venv
from pathlib import Path

LOCK = Path(__file__).parent.parent / "requirements-dev.txt"


def install_command(target: Path) -> list[str]:
    python = str(target / "bin" / "python")
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", "--quiet", "--python", python]
    if importlib.util.find_spec("ensurepip"):
        subprocess.run([python, "-m", "ensurepip"], check=True, stdout=subprocess.DEVNULL)
        return [python, "-m", "pip", "install", "--quiet"]
    # Debian and Ubuntu ship Python without ensurepip.
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", "--python", python, "install", "--quiet"]
    sys.exit("This Python cannot install packages. Install python3-venv, python3-pip or uv, then run make again.")


def main(target: Path) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 - the one file that an older Python may run
        sys.exit(f"Patchbay needs Python 3.11 or later, not {sys.version.split()[0]}. Try: make PYTHON=python3.12")
    if (target / "bin" / "uv").exists():
        return
    print(f"Setting up {target}", flush=True)
    venv.create(target, symlinks=True)
    pinned_uv = next(line for line in LOCK.read_text().splitlines() if line.startswith("uv=="))
    sys.exit(subprocess.run([*install_command(target), pinned_uv], check=False).returncode)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
