"""A three-file distribution called vllm, and a series for it."""

import base64
import hashlib
import venv
from dataclasses import dataclass
from pathlib import Path

import pytest

from serving.catalog import pin

SOURCES = {
    "vllm/__init__.py": "",
    "vllm/head.py": "def build():\n    first = 1\n    second = 2\n    return first + second\n",
    "vllm/router.py": "def route(x):\n    x = x * 2\n    x = x * 2\n    return x\n",
}
HEADER = "Symptom: s\nCause: c\n  goes on\nUpstream: none\nProbe: a-probe\nDrop-when: d\n"
PATCHES = {
    "head.patch": f"""Count to three

{HEADER}
diff --git a/vllm/head.py b/vllm/head.py
--- a/vllm/head.py
+++ b/vllm/head.py
@@ -1,4 +1,4 @@
 def build():
     first = 1
-    second = 2
+    second = 3
     return first + second
""",
    "router.patch": f"""Scale once

{HEADER}
diff --git a/vllm/head.py b/vllm/head.py
--- a/vllm/head.py
+++ b/vllm/head.py
@@ -1,4 +1,4 @@
 def build():
     first = 1
     second = 3
-    return first + second
+    return first * second
diff --git a/vllm/router.py b/vllm/router.py
--- a/vllm/router.py
+++ b/vllm/router.py
@@ -1,4 +1,3 @@
 def route(x):
     x = x * 2
-    x = x * 2
     return x
diff --git a/vllm/shared.py b/vllm/shared.py
new file mode 100644
--- /dev/null
+++ b/vllm/shared.py
@@ -0,0 +1 @@
+ADDED = True
""",
}


def _add_distribution(site, package, version, sources):
    info = site / f"{package}-0.dist-info"
    info.mkdir()
    (site / package).mkdir()
    record = ""
    for path, text in sources.items():
        (site / path).write_text(text)
        digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
        record += f"{path},sha256={digest},{len(text)}\n"
    (info / "RECORD").write_text(record)
    (info / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")


@dataclass
class FakeVllm:
    python: Path
    site: Path

    def add_omni(self, version, sources):
        _add_distribution(self.site, "vllm_omni", version, sources)

    def snapshot(self):
        files = (path for path in (self.site / "vllm").rglob("*") if path.is_file() and path.suffix != ".pyc")
        return {str(path.relative_to(self.site)): path.read_text() for path in files}


@pytest.fixture
def series(tmp_path, monkeypatch):
    """A two-patch series in place of the shipped one."""
    monkeypatch.setattr(pin, "PATCHES", tmp_path / "patches")
    folder, *others = (upstream.patch_folder for upstream in pin.current_pin().all_upstreams())
    for each in (folder, *others):
        each.mkdir(parents=True)
        (each / "series").touch()
    for name, text in (PATCHES | {"series": "head.patch\nrouter.patch\n"}).items():
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def fake_vllm(tmp_path):
    """Installs the fake vLLM, for tests that would damage a real installation."""

    def install(version=None, sources=SOURCES, folder="venv"):
        venv.create(tmp_path / folder, symlinks=True, clear=True)
        site = next((tmp_path / folder).glob("lib/python*/site-packages"))
        _add_distribution(site, "vllm", version or pin.current_pin().vllm, sources)
        return FakeVllm(tmp_path / folder / "bin/python", site)

    return install
