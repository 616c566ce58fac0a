import os

from huggingface_hub import constants

from serving.engine.phases import DownloadMonitor, start_phase

# From a start of vLLM 0.35.0 on an H200.
LOG = [
    ("INFO 12-29 11:09:23 [startup.py:38] version 0.35.0", None),
    ("INFO 12-29 11:09:23 [startup.py:96] non-default args: {}", "loading"),
    ("INFO 12-29 11:09:56 [model_runner.py:461] Model loading took 18.07 GiB memory", "warming up"),
    ("INFO 12-29 11:09:59 [monitor.py:40] [backbone] Starting torch.compile", "compiling"),
    ("INFO 12-29 11:10:35 [backends.py:907] collected artifacts: 31 entries", "compiling"),
    ("INFO 12-29 11:10:35 [monitor.py:62] [backbone] torch.compile took 36.64 s in total", "warming up"),
    ("Capturing CUDA graphs (PIECEWISE):   0%|          | 0/51", "capturing graphs"),
]


def test_the_latest_matching_log_line_sets_the_phase():
    lines, phases = zip(*LOG, strict=True)
    assert tuple(start_phase(lines[: n + 1]) for n in range(len(LOG))) == phases


def test_a_growing_file_in_the_hubs_cache_is_a_download(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    (blobs := tmp_path / "models--org--model" / "blobs").mkdir(parents=True)
    (part := blobs / "abc.123.incomplete").touch()
    download, other = DownloadMonitor("org/model"), DownloadMonitor("org/other")
    assert not DownloadMonitor(str(tmp_path)).is_active()
    assert not download.is_active()
    part.write_text("more")
    os.utime(part, (0, 0))  # The mtime must not matter, because the wall clock can jump.
    assert (download.is_active(), other.is_active()) == (True, False)
    part.unlink()
    assert not download.is_active()
