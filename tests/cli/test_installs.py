"""An installed Patchbay carries its configs and patches, and serves from outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import openai
import pytest
from uv import find_uv_bin

from serving.environments import store
from serving.environments.builder import environment_name
from testkit.terminal import running_stack, survivors

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def uv(*arguments):
    subprocess.run([find_uv_bin(), *arguments, "--quiet"], check=True)


def installed(source, folder):
    uv("venv", "--python", sys.executable, folder / "venv")
    uv("pip", "install", "--python", folder / "venv/bin/python", source)
    return folder / "venv/bin/patchbay"


def test_an_install_from_git_has_its_series_recipes_and_templates(tmp_path):
    program = installed(f"git+{ROOT.as_uri()}", tmp_path)
    subprocess.run([program, "patches", "lint"], cwd=tmp_path, check=True)
    command = [program, "serve", "gemma-4", "--gpu", "h200", "--dry-run"]
    printed = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"}, text=True)
    assert f"--chat-template {tmp_path}/venv/" in printed


def test_patchbay_up_serves_from_a_wheel(tmp_path, stock_python):
    uv("build", ROOT, "--out-dir", tmp_path / "dist")
    program = installed(next(tmp_path.glob("dist/*.whl")), tmp_path)
    # A home with the stock engine alone, so that the installed package has to patch it with its own data.
    stock = environment_name("text", stock=True)
    (tmp_path / "home/engines").mkdir(parents=True)
    (tmp_path / "home/engines" / stock).symlink_to(store.engines_folder() / stock)
    environment = os.environ | {"PATCHBAY_HOME": str(tmp_path / "home"), "PATCHBAY_API_KEYS": "first-key,second-key"}

    command = [program, "up", "--port", "{port}"]
    with running_stack(command, tmp_path, environment, cwd=tmp_path) as stack:
        stack.wait_for("demo is ready")
        with openai.OpenAI(base_url=f"{stack.url}/v1", api_key="second-key") as client:
            question = [{"role": "user", "content": "What is the capital of Japan?"}]
            response = client.chat.completions.create(model="demo", messages=question, temperature=0, max_tokens=12)
        processes = stack.descendants()
        stack.process.terminate()
        assert stack.process.wait(120) == 0

    assert "Tokyo" in response.choices[0].message.content
    assert "Patching the text engine" in stack.output
    assert "first-key" not in stack.output
    assert survivors(processes) == []
