"""The host memory that is available to this process and its children."""

import contextlib
import re
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


def available_memory() -> int:
    """Return the host's available bytes, or fewer under the cgroup limit of a container or a systemd unit."""
    headroom = [psutil.virtual_memory().available]
    own_group = _CGROUPS / Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
    for group in (own_group, *own_group.parents):
        # A group with no limit says "max", and cgroups v1 has neither file.
        with contextlib.suppress(OSError, ValueError):
            headroom.append(int((group / "memory.max").read_text()) - _anonymous_bytes(group))
    return min(headroom)


def _anonymous_bytes(group: Path) -> int:
    return int(re.findall(r"^anon +(\d+)", (group / "memory.stat").read_text(), re.MULTILINE)[0])
