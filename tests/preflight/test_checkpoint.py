"""Folders and repositories that cannot be read, or are damaged. None of this needs an engine."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from serving.errors import UsageError
from serving.preflight.checkpoint import open_checkpoint
from serving.preflight.report import FindingError
from tests.checkpoints.shards import write_checkpoint
from tests.checkpoints.small import qwen3_moe

SHARD = "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"


def names_in(folder):
    return {path.name for path in folder.iterdir()}


class Hub(BaseHTTPRequestHandler):
    """Serves the server's folder as the repository org/model."""

    def do_GET(self):
        hub = self.server
        if hub.refusal:
            return self.reply(hub.refusal[0], b"{}", {"X-Error-Code": hub.refusal[1]})
        if self.path.startswith("/api/"):
            files = [{"rfilename": name} for name in (*names_in(hub.folder), "../outside.json")]
            return self.reply(200, json.dumps({"id": "org/model", "sha": "c" * 40, "siblings": files}).encode())
        content = (hub.folder / self.path.removeprefix(f"/org/model/resolve/{'c' * 40}/")).read_bytes()
        if not hub.ranges:
            return self.reply(200, content)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        hub.sent += len(content[first : last + 1])
        if first >= len(content):
            return self.reply(416, b"")
        return self.reply(206, content[first : last + 1], {"Content-Range": f"bytes {first}-{last}/{len(content)}"})

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "model", *qwen3_moe(), tensors_per_shard=100)


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.refusal, server.ranges, server.sent = folder, None, True, 0
        server.handle_error = lambda *_: None  # the client hangs up on a reply that ignores its range
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["folder", "hub"])
def findings(request, folder, tmp_path):
    reference = str(folder) if request.param == "folder" else request.getfixturevalue("hub") and "org/model"
    return lambda: findings_of(reference, tmp_path)


def findings_of(reference, tmp_path):
    try:
        return open_checkpoint(reference, None, tmp_path / "mirror").findings
    except FindingError as error:
        return [error.finding]


def header(text):
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize("ranges", [True, False])
def test_repository_is_mirrored_without_weights_or_code(hub, folder, tmp_path, ranges):
    hub.ranges = ranges
    (folder / "modeling.py").write_text("raise SystemExit")
    mirrored = open_checkpoint("org/model", None, tmp_path / "mirror")
    assert mirrored.findings == []
    assert mirrored.tensors == open_checkpoint(str(folder), None, tmp_path).tensors
    kept = [path for path in (tmp_path / "mirror").rglob("*") if path.is_file()]
    assert {path.name for path in kept} == names_in(folder) - {"modeling.py"}
    assert max(hub.sent, sum(path.stat().st_size for path in kept)) < 50_000


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "truncated"),
        (header(b"{not json"), "corrupt"),
        (header(b"[]"), "corrupt"),
        (header(b'{"a": {"dtype": "F32", "shape": [-1], "data_offsets": [0, 4]}}') + bytes(4), "corrupt"),
        (header(b'{"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}}') + bytes(4), "offsets of a"),
        (header(b'{"a": {"dtype": "Q4", "shape": [8], "data_offsets": [0, 4]}}') + bytes(4), "'Q4' is not a tensor"),
        ((2**60).to_bytes(8, "little") + b"{}", "too large"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_damaged_shard(findings, folder, content, said):
    (folder / SHARD).write_bytes(content)
    [finding] = findings()
    assert finding.severity == "fault" and SHARD in finding.message and said in finding.message


def test_truncated_shard(findings, folder):
    size = (folder / SHARD).stat().st_size
    os.truncate(folder / SHARD, size - 1)
    assert [finding.message for finding in findings()] == [
        f"{SHARD} is truncated: it has {size - 1:,} of {size:,} bytes."
    ]


@pytest.mark.parametrize("gone", [[SHARD], [SHARD, INDEX]])
def test_missing_shard(findings, folder, gone):
    for name in gone:
        (folder / name).unlink()
    assert [finding.message for finding in findings()] == [f"The shard {SHARD} is missing."]


@pytest.mark.parametrize(("name", "said"), [("model.gguf", "GGUF"), ("pytorch_model.bin", "PyTorch .bin")])
def test_other_weight_formats(findings, folder, name, said):
    for path in list(folder.glob("model*")):
        path.unlink()
    (folder / name).write_bytes(b"weights")
    [finding] = findings()
    assert finding.severity == "unknown" and said in finding.message


def test_broken_config(findings, folder):
    (folder / "config.json").write_text('{"model_type": "llama",}')
    assert "config.json is not valid JSON" in findings()[0].message


@pytest.mark.parametrize(
    ("refusal", "severity", "said"),
    [
        ((403, "GatedRepo"), "unknown", "is gated"),
        ((401, "RepoNotFound"), "unknown", "does not exist, or it is private"),
        ((404, "RevisionNotFound"), "fault", "has no revision"),
        ((503, ""), "unknown", "cannot be reached: HTTP 503"),
    ],
)
def test_hub_refuses(hub, tmp_path, refusal, severity, said):
    hub.refusal = refusal
    [finding] = findings_of("org/model", tmp_path)
    assert finding.severity == severity and said in finding.message


def test_no_network_falls_back_on_a_downloaded_copy(hub, folder, tmp_path):
    hub.shutdown()
    hub.server_close()
    [finding] = findings_of("org/model", tmp_path)
    assert (finding.kind, finding.severity) == ("network", "unknown")

    cached = tmp_path / "cache" / "models--org--model"
    for part in ("refs", "snapshots"):
        (cached / part).mkdir(parents=True)
    (cached / "refs" / "main").write_text("c" * 40)
    copy = folder.rename(cached / "snapshots" / ("c" * 40))
    assert open_checkpoint("org/model", None, tmp_path / "mirror").folder == copy


@pytest.mark.parametrize("reference", ["/no/such/folder", "a/b/c"])
def test_reference_that_names_nothing(tmp_path, reference):
    with pytest.raises(UsageError, match=reference):
        open_checkpoint(reference, None, tmp_path)
