"""Claude Code and Codex, set up as the manual says, edit a file through the gateway. The model's output is scripted."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from testkit.terminal import PATCHBAY, running_stack
from testkit.tool_calls.formats import FORMATS
from tests.requests.conftest import server  # noqa: F401 - a fixture

KEY = "sk-a-key-for-the-agents"
MANUAL = (Path(__file__).parents[2] / "docs" / "agents.md").read_text()
# The tags of every format, in a text that is long enough to be streamed.
CODE = 'TAGS = ["</tool_call>", "<tool_call|>", ")]"]\n' + "print('a line \\\\', {\"n\": 12})\n" * 8
# The tokenizer has a token for each byte.
LONG_CONTEXT = ["--max-model-len=524288"]


@pytest.fixture(params=FORMATS)
def family(request):
    return request.param


@pytest.fixture
def run_agent(server, family, tmp_path):  # noqa: F811
    """Returns a function that scripts the calls, each after the text that the last one printed, and runs a CLI."""

    def run(calls, program, *arguments, setup):
        markup = FORMATS[family]
        turns = {text: markup.write_calls([call]).strip() for text, call in calls.items()} | {"sum=42": "All done."}
        outputs = {text: markup.reasoning.format("Next.") + turn for text, turn in reversed(turns.items())}
        server.configure(family, outputs=outputs, options=LONG_CONTEXT)
        config = tmp_path / "gateway.yaml"
        model = {"replicas": [server.url], "aliases": ["default", "gpt-5.5"]}
        config.write_text(yaml.safe_dump({"models": {"m": model}, "keys": {"agent": {"key": KEY}}}))
        [executable] = Path(os.environ["AGENT_SDKS"]).resolve().glob(f"lib/*/site-packages/{program}")
        with running_stack([*PATCHBAY, "gateway", "--config", config, "--port", "{port}"], tmp_path) as gateway:
            gateway.wait_for('"serving"', timeout=60)
            (work := tmp_path / "work").mkdir()
            # The CLIs get none of the user's variables and settings, which could hold real keys.
            environment = {"PATH": os.defpath, "HOME": str(tmp_path), "PATCHBAY_KEY": KEY}
            environment["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
            script = setup.replace("http://127.0.0.1:8000", gateway.url) + '\nexec "$@" < /dev/null'
            command = ["sh", "-c", script, "sh", executable, *arguments]
            result = subprocess.run(
                command, env=environment, cwd=work, capture_output=True, text=True, timeout=60, check=False
            )
        assert (result.returncode, result.stdout.strip()) == (0, "All done."), result.stderr + gateway.output
        return (work / "tags.py").read_text()

    return run


def test_claude_code(run_agent):
    [exports] = re.findall(r"```sh\n(export ANTHROPIC.*?)\nclaude\n```", MANUAL, re.DOTALL)
    calls = {
        "Write the file": ("Write", {"file_path": "tags.py", "content": CODE}),
        "created successfully": ("Bash", {"command": "echo sum=$((40 + 2))", "timeout": 9000}),
    }
    arguments = "--print", "Write the file", "--allowedTools=Write,Bash"
    setup = exports.replace("=KEY", f"={KEY}")
    assert run_agent(calls, "claude_agent_sdk/_bundled/claude", *arguments, setup=setup) == CODE


@pytest.mark.parametrize("name", ["default", "gpt-5.5"])
def test_codex(run_agent, name):
    [config] = re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL)
    added = "".join(f"+{line}\n" for line in CODE.splitlines())
    patch = f"*** Begin Patch\n*** Add File: tags.py\n{added}*** End Patch\n"
    by_shell = "exec_command", {"cmd": f"apply_patch <<'END'\n{patch}END\n"}
    calls = {
        "Write the file": by_shell if name == "default" else ("apply_patch", {"input": patch}),
        "A tags.py": ("exec_command", {"cmd": "echo sum=$((40 + 2))", "yield_time_ms": 9000}),
    }
    setup = f"mkdir ~/.codex; cat > ~/.codex/config.toml <<'END'\n{config}\n[analytics]\nenabled = false\nEND"
    arguments = "exec", f"--model={name}", "--skip-git-repo-check", "--sandbox=workspace-write", "Write the file"
    assert run_agent(calls, "codex_cli_bin/bin/codex", *arguments, setup=setup) == CODE
