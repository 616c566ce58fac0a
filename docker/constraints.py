"""constraints.py BASE LOCK: prints the constraints for installing into a base image. BASE lists its packages.

Upstream's image has the versions of its release date, and Patchbay and vllm-omni may need later ones. uv keeps an
compatible installed version. With these constraints, an incompatible one moves no further than the locked version.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version


def pins(file: Path) -> dict[str, Version]:
    """Return the file's pinned versions whose markers apply to this interpreter."""
    requirements = (Requirement(line) for line in file.read_text().splitlines() if "==" in line)
    return {
        canonicalize_name(each.name): Version(next(iter(each.specifier)).version)
        for each in requirements
        if each.marker is None or each.marker.evaluate()
    }


def constraints(base: dict[str, Version], lock: dict[str, Version]) -> Iterator[str]:
    for name in sorted((base | lock).keys() - {"uv"}):
        low, high = min(versions := [each[name] for each in (base, lock) if name in each]), max(versions)
        # A range cannot have a local version, such as torch's +cu130.
        yield f"{name}=={low}" if low == high else f"{name}>={low.public},<={high.public}"


if __name__ == "__main__":
    print(*constraints(pins(Path(sys.argv[1])), pins(Path(sys.argv[2]))), sep="\n")
