"""Puts this package's vLLM plugins into an engine environment.

They are copied from the running package, which works alike from a checkout, a wheel or a git URL.
"""

from importlib.metadata import distribution
from pathlib import Path

from serving.catalog.paths import PACKAGE

DISTRIBUTION = "vllm-patchbay"


def plugin_files() -> dict[str, bytes]:
    """Return the files to install, keyed by their path under site-packages."""
    files = {f"{PACKAGE.name}/__init__.py": b""} | {
        str(path.relative_to(PACKAGE.parent)): path.read_bytes()
        for path in sorted((PACKAGE / "plugins").rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    own = distribution(DISTRIBUTION)
    groups = sorted(group for group in own.entry_points.groups if group.startswith("vllm."))
    entry_points = "".join(
        f"[{group}]\n" + "".join(f"{entry.name} = {entry.value}\n" for entry in own.entry_points.select(group=group))
        for group in groups
    )
    info = f"vllm_patchbay_plugins-{own.version}.dist-info"
    files[f"{info}/entry_points.txt"] = entry_points.encode()
    files[f"{info}/METADATA"] = (
        f"Metadata-Version: 2.1\nName: {DISTRIBUTION}-plugins\nVersion: {own.version}\n".encode()
    )
    return files


def install_plugins(site_packages: Path) -> None:
    for name, content in plugin_files().items():
        (site_packages / name).parent.mkdir(parents=True, exist_ok=True)
        (site_packages / name).write_bytes(content)
