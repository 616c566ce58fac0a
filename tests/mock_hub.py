"""A mock Hugging Face hub on loopback, whose `main` branch can move."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants

from testkit.terminal import patchbay


class HubHandler(BaseHTTPRequestHandler):
    """Serves each subfolder of the server's folder as org/NAME, and counts the bytes sent of each file."""

    def do_GET(self):
        self.server.requests.append(self.path)
        path = self.path.partition("?")[0].removeprefix("/api/models")
        _, _, name, route, revision, *file = map(unquote, [*path.split("/"), "", ""])
        file = "/".join(filter(None, file))
        if name == "gated":
            return self.respond(401, b"{}", {"X-Error-Code": "GatedRepo"})
        if not (self.server.folder / name).is_dir():
            return self.respond(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        commit = self.server.main(name) if revision in ("", "main") else revision
        if not (folder := self.server.folder_at(name, commit)).is_dir():
            return self.respond(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        files = {str(each.relative_to(folder)): each.stat().st_size for each in folder.rglob("*") if each.is_file()}
        if route == "tree" and not file:
            entries = [{"type": "file", "path": n, "size": size, "oid": _tag(commit, n)} for n, size in files.items()]
            return self.respond(200, json.dumps(entries).encode())
        if route in ("", "revision"):
            info = {"id": f"org/{name}", "sha": commit, "siblings": [{"rfilename": each} for each in files]}
            return self.respond(200, json.dumps(info).encode())
        if file not in files:
            return self.respond(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.send_file(folder / file, files[file], {"X-Repo-Commit": commit, "ETag": f'"{_tag(commit, file)}"'})

    do_HEAD = do_GET

    def send_file(self, file, size, headers):
        if self.command == "HEAD":
            return self.respond(200, b"", headers | {"Content-Length": size})
        if file.name in self.server.rejected:
            return self.respond(403, b"")
        first, _, last = (self.headers["Range"] or "bytes=0-").removeprefix("bytes=").partition("-")
        with file.open("rb") as opened:
            opened.seek(int(first))
            body = opened.read(int(last or size) - int(first) + 1)
        self.server.sent[file.name] = self.server.sent.get(file.name, 0) + len(body)
        headers["Content-Range"] = f"bytes {first}-{int(first) + len(body) - 1}/{size}"
        return self.respond(206 if self.headers["Range"] else 200, body, headers)

    def respond(self, status, body, headers=()):
        self.send_response(status)
        for header in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def _tag(*words):
    return hashlib.sha1(repr(words).encode()).hexdigest()


class MockHub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.folder, self.cache, self._pushes = folder / "hub", folder / "cache", {}
        self.sent, self.rejected, self.requests = {}, set(), []
        self.env = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HUB_CACHE": str(self.cache)}

    def main(self, name):
        return _tag(name, self._pushes.get(name, 0))

    def folder_at(self, name, commit):
        return self.folder / name if commit == self.main(name) else self.folder.with_name("history") / name / commit

    def push(self, *names):
        """Moves `main` to a new commit with the same files, which the test may then change."""
        for name in names:
            earlier = self.main(name)
            self._pushes[name] = self._pushes.get(name, 0) + 1
            shutil.copytree(self.folder / name, self.folder_at(name, earlier))

    def add(self, name, files):
        for file, content in files.items():
            (path := self.folder / name / file).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content if isinstance(content, str) else json.dumps(content))

    def patchbay(self, *words, env=None):
        return patchbay(*words, env=self.env | (env or {}), timeout=300)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub(tmp_path) as server:
        address = server.env["HF_ENDPOINT"]
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.cache))
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
