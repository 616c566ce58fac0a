"""Folders and repositories that cannot be read, or are damaged. None of this imports vLLM."""

import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from serving.errors import UsageError
from serving.preflight.checkpoints.reader import open_checkpoint
from serving.preflight.report import FindingError
from testkit.checkpoints.shards import write_checkpoint
from testkit.checkpoints.tiny_qwen import qwen3_moe

SHARD = "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"


def names_in(folder):
    return {path.name for path in folder.iterdir()}


class FakeHub(BaseHTTPRequestHandler):
    """Serves the server's folder as the repository org/model."""

    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        if hub.limits and hub.limited in self.path:
            return self.respond(429, b"{}", hub.limits.pop())
        if hub.error:
            return self.respond(hub.error[0], b"{}", {"X-Error-Code": hub.error[1]})
        if self.path.startswith("/api/"):
            files = [{"rfilename": name} for name in (*names_in(hub.folder), "../outside.json")]
            return self.respond(200, json.dumps({"id": "org/model", "sha": hub.commit, "siblings": files}).encode())
        content = (hub.folder / self.path.removeprefix(f"/org/model/resolve/{hub.commit}/")).read_bytes()
        if not hub.ranges:
            return self.respond(200, content)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        hub.sent += len(content[first : last + 1])
        if first >= len(content):
            return self.respond(416, b"")
        return self.respond(206, content[first : last + 1], {"Content-Range": f"bytes {first}-{last}/{len(content)}"})

    def respond(self, status, body, headers=()):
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
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHub) as server:
        server.folder, server.error, server.ranges, server.sent = folder, None, True, 0
        server.commit, server.requests, server.limits, server.limited = "c" * 40, [], [], ""
        server.handle_error = lambda *_: None  # the client disconnects when a response ignores Range
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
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


def with_shape(shape, dtype="F32", size=4, **others):
    tensor = {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}
    return header(json.dumps({"a": tensor, **others}).encode()) + bytes(size)


@pytest.fixture
def waits(monkeypatch):
    """Records the hub reader's sleeps, on a fake clock that advances only during them."""
    slept = []
    clock = SimpleNamespace(sleep=lambda seconds: seconds and slept.append(seconds), time=lambda: 0)
    clock.monotonic = lambda: sum(slept)
    monkeypatch.setattr("serving.preflight.checkpoints.hub.time", clock)
    return slept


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
    ("content", "message"),
    [
        (b"", "truncated"),
        (header(b"{not json"), "corrupt"),
        (header(b"[]"), "corrupt"),
        (header(b'{"a": {"dtype": "F32", "shape": [-1], "data_offsets": [0, 4]}}') + bytes(4), "corrupt"),
        (header(b'{"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}}') + bytes(4), "offsets of a"),
        (header(b'{"a": {"dtype": "Q4", "shape": [8], "data_offsets": [0, 4]}}') + bytes(4), "'Q4' is not a tensor"),
        ((2**60).to_bytes(8, "little") + b"{}", "too large"),
        (with_shape([1], __metadata__={"step": 1000}), "corrupt"),
        (with_shape([2**62] * 64), "absurdly large"),
        (with_shape([2**62] * 100_000), "corrupt"),
        (with_shape([10**4000]), "corrupt"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else f"{len(value)} bytes",
)
def test_damaged_shard(findings, folder, content, message):
    (folder / SHARD).write_bytes(content)
    [finding] = findings()
    assert finding.severity == "fault" and SHARD in finding.message and message in finding.message


EDGE_CASES = [
    *(with_shape([1], __metadata__=value) for value in (None, {}, {"a": "b"}, {"a": 1}, {"a": None}, [], "text")),
    *(with_shape(shape) for shape in ([], [1.0], [True], ["1"], None, [1] * 64)),
    *(with_shape(shape, size=0) for shape in ([0], [0, 5], [2**62, 2**62, 0])),
    *(with_shape([count], dtype, 1) for dtype, count in (("F4", 2), ("F4", 1), ("F8_E8M0", 1), ("u8", 1))),
    with_shape([1], b={"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}),
    with_shape([1]) + b"more",
    *map(header, (b"{}", b"{}  ", b" {}", b"{}\0", b"\xef\xbb\xbf{}", b"", b'{"__metadata__": {"a": "\xff"}}')),
]
OPEN_WITH_SAFETENSORS = """
import safetensors, sys
for path in sys.argv[1:]:
    try:
        print(bool(safetensors.safe_open(path, "numpy")))
    except safetensors.SafetensorError:
        print(False)
"""


def test_header_validation_matches_safetensors(folder, tmp_path, patched_python):
    paths, passed = [tmp_path / f"{number}.safetensors" for number in range(len(EDGE_CASES))], []
    for path, content in zip(paths, EDGE_CASES, strict=True):
        for place in (path, folder / SHARD):
            place.write_bytes(content)
        passed.append(str(not findings_of(str(folder), tmp_path)))
    opened = subprocess.check_output([patched_python, "-c", OPEN_WITH_SAFETENSORS, *paths], text=True).split()
    assert dict(zip(EDGE_CASES, passed, strict=True)) == dict(zip(EDGE_CASES, opened, strict=True))
    assert set(opened) == {"True", "False"}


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


@pytest.mark.parametrize(("name", "message"), [("model.gguf", "GGUF"), ("pytorch_model.bin", "PyTorch .bin")])
def test_other_weight_formats(findings, folder, name, message):
    for path in list(folder.glob("model*")):
        path.unlink()
    (folder / name).write_bytes(b"weights")
    [finding] = findings()
    assert finding.severity == "unknown" and message in finding.message


def test_broken_config(findings, folder):
    (folder / "config.json").write_text('{"model_type": "llama",}')
    assert "config.json is not valid JSON" in findings()[0].message


@pytest.mark.parametrize(
    ("error", "severity", "message"),
    [
        ((403, "GatedRepo"), "unknown", "is gated"),
        ((401, "RepoNotFound"), "unknown", "does not exist, or it is private"),
        ((404, "RevisionNotFound"), "fault", "has no revision"),
        ((503, ""), "unknown", "cannot be reached: HTTP 503"),
    ],
)
def test_hub_error_status(hub, tmp_path, error, severity, message):
    hub.error = error
    [finding] = findings_of("org/model", tmp_path)
    assert finding.severity == severity and message in finding.message


@pytest.mark.parametrize("limited", ["/api/", SHARD])
@pytest.mark.parametrize(
    "limit",
    [
        {"Retry-After": "40"},
        {"Retry-After": "Thu, 01 Jan 1970 00:00:40 GMT"},
        {"RateLimit": '"api";r=0;t=39'},
    ],
    ids=["seconds", "a date", "the hub's own header"],
)
def test_rate_limit_is_waited_out(hub, tmp_path, waits, limited, limit):
    hub.limits, hub.limited, progress = [limit], limited, []
    assert open_checkpoint("org/model", None, tmp_path / "mirror", progress=progress.append).findings == []
    assert waits[0] == 40
    assert progress == ["The hub is limiting requests. Waiting 40 s. HF_TOKEN raises the limit."]


@pytest.mark.parametrize(("seconds", "waited"), [(5, [5, 5, 5]), (3600, [])])
def test_persistent_rate_limit(hub, tmp_path, waits, monkeypatch, seconds, waited):
    monkeypatch.setattr("serving.preflight.checkpoints.hub.get_token", lambda: None)
    hub.limits = [{"Retry-After": seconds}] * 10
    [finding] = findings_of("org/model", tmp_path)
    assert finding.severity == "unknown" and f"a wait of {seconds} s" in finding.message
    assert finding.remedy.startswith("Set HF_TOKEN")
    assert (waits, len(hub.requests)) == (waited, len(waited) + 1)


def test_headers_are_read_once_for_each_commit(hub, folder, tmp_path):
    def read(revision=None):
        hub.requests.clear()
        return open_checkpoint("org/model", revision, tmp_path / "mirror").tensors

    first = read()
    assert (read(), hub.requests) == (first, ["/api/models/org/model"])
    write_checkpoint(folder, *qwen3_moe(hidden_size=256), tensors_per_shard=100)
    hub.commit = "d" * 40
    assert read()["model.norm.weight"].shape == (256,)
    assert (read("c" * 40), hub.requests) == (first, [])

    for entry in (tmp_path / "assets").rglob("*"):
        if entry.is_file():
            entry.write_bytes(b"damaged")
    assert read()["model.norm.weight"].shape == (256,)


def test_no_network_falls_back_on_an_earlier_check(hub, tmp_path, waits):
    first = open_checkpoint("org/model", None, tmp_path / "mirror")
    hub.error = (503, "")
    again = open_checkpoint("org/model", None, tmp_path / "again")
    assert again.tensors == first.tensors and "from the cache of an earlier check" in again.notes[0]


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
def test_invalid_checkpoint_reference(tmp_path, reference):
    with pytest.raises(UsageError, match=reference):
        open_checkpoint(reference, None, tmp_path)
