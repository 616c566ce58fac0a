import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from serving.engine.logs import first_error
from serving.engine.ports import claimed_port, reserved_port
from testkit.terminal import PATCHBAY, patchbay, running_stack, survivors


def test_help_needs_no_engine_and_imports_nothing_heavy():
    code = "import sys; from serving.cli.app import build_app; build_app(); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert loaded.isdisjoint({"torch", "vllm", "fastapi", "huggingface_hub", "httpx2", "psutil"})
    assert "recipes" in patchbay("--help").stdout


def test_recipes_gives_gpu_counts_and_reasons():
    glm = next(row for row in json.loads(patchbay("recipes", "--json").stdout) if row["name"] == "glm-5.3")
    assert [layout["count"] for layout in glm["gpus"]["h200"]["layouts"]] == [8, 4]
    assert glm["gpus"]["rtx5090"]["unsupported"] in patchbay("recipes").stdout


def test_a_dry_run_prints_a_command_that_a_shell_runs_with_the_users_text_intact(tmp_path):
    (tmp_path / "vllm").write_text('#!/bin/sh\nprintf "%s\\n" "$VLLM_USE_FLASHINFER_MOE_FP4" "$@"\n')
    (tmp_path / "vllm").chmod(0o755)
    folder = "/models/it's $(here); `x`"
    printed = patchbay(
        "serve", "gemma-4", "--gpu", "RTX 5090", "--checkpoint", folder, "--dry-run", "--", "--seed", "7"
    )
    ran = subprocess.check_output(["/bin/sh", "-c", printed.stdout], env={"PATH": str(tmp_path)}, text=True)
    assert ran.splitlines()[:3] == ["1", "serve", folder]
    assert "--seed\n7\n" in ran


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["serve", "lama-4"], 2, "Did you mean 'llama-4'?"),
        (["serve", "gemma-4", "--gpu", "b300", "--dry-run"], 2, "Did you mean 'b200'?"),
        (["serve", "glm-5.3", "--gpu", "rtx5090", "--dry-run"], 1, "It runs on: h200, b200."),
        (["serve", "gone.yaml"], 2, "Cannot read gone.yaml"),
        (["serve", "demo", "--checkpoint", "/no/such/folder"], 2, "/no/such/folder does not exist"),
        (["up", "demo", "gemma-4", "--checkpoint", "a/b"], 2, "go with one recipe"),
        (["patches", "apply", "--python", sys.executable], 1, "vLLM is not installed"),
    ],
)
def test_an_expected_failure_is_one_message(arguments, status, message):
    result = patchbay(*arguments)
    assert result.returncode == status
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_a_port_in_use_is_reported_before_anything_starts():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = patchbay("up", "--port", taken.getsockname()[1])
    assert (result.returncode, result.stdout) == (2, "")
    assert "Address already in use" in result.stderr


def test_a_second_up_is_rejected_before_the_first_listens():
    with reserved_port() as port, claimed_port("127.0.0.1", port):
        result = patchbay("up", "--port", port, timeout=120)
    assert (result.returncode, result.stdout) == (2, "")
    assert f"Another `patchbay up` is using port {port}" in result.stderr


def test_a_full_disk_is_one_line():
    with Path("/dev/full").open("w") as full:
        other = subprocess.run([*PATCHBAY, "--version"], stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert other.returncode and "Traceback" not in other.stderr
    assert "patchbay: No space left on device" in other.stderr


def test_a_checkpoint_of_another_family_gets_a_warning(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_moe"}')
    [line] = patchbay("serve", "gemma-4", "--gpu", "h200", "--checkpoint", tmp_path, "--dry-run").stderr.splitlines()
    assert all(word in line for word in ("warning", "qwen3_moe", "gemma-4.jinja", "tool-call-parser 'gemma4'"))


def test_a_crashed_engine_is_reported_with_the_end_of_its_log(tmp_path):
    with running_stack([*PATCHBAY, "up", "--port", "{port}", "--", "--max-modle-len", "8"], tmp_path) as stack:
        stack.wait_for("Starting demo")
        processes = stack.descendants()
        assert stack.process.wait(600) == 1
    assert "The engine demo exited with status 2" in stack.output
    assert "unrecognized arguments: --max-modle-len" in stack.output
    assert survivors(processes) == []


@pytest.mark.parametrize("end", ["press_ctrl_c", "kill"])
def test_ending_up_while_its_engines_load_leaves_no_process(tmp_path, end):
    command = [*PATCHBAY, "up", "--replicas", "2", "--port", "{port}"]
    with running_stack(command, tmp_path, os.environ) as stack:
        stack.wait_for("Starting demo-2")
        processes = stack.descendants()
        stack.process.kill() if end == "kill" else stack.press_ctrl_c()
        stack.process.wait(60)
    assert len(processes) >= 3
    assert survivors(processes) == []
    assert "Traceback" not in stack.output


def test_the_root_cause_is_picked_from_above_vllms_closing_traceback():
    log = [
        "(EngineCore pid=7) WARNING 01-01 00:00:00 [a.py:1] ImportError: an optional module",
        "\x1b[0;36m(EngineCore pid=7)\x1b[0m ERROR 01-01 00:00:00 [core.py:9]     raise ValueError(text)",
        "\x1b[0;36m(EngineCore pid=7)\x1b[0m ERROR 01-01 00:00:00 [core.py:9] torch.OutOfMemoryError: 2 GiB",
        "(APIServer pid=6) RuntimeError: Engine core initialization failed. See root cause above.",
    ]
    assert first_error(log) == "torch.OutOfMemoryError: 2 GiB"
