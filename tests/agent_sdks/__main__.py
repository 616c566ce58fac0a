"""Serves a bare checkpoint on the CPU, and runs each SDK's tool loop through the gateway."""

import argparse
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

from testkit.terminal import PATCHBAY, running_stack

parser = argparse.ArgumentParser("python -m tests.agent_sdks", description=__doc__, allow_abbrev=False)
parser.add_argument("python", help="an interpreter with the packages in sdks.txt")
parser.add_argument("loops", nargs="*", help="only these loops")
parser.add_argument("--checkpoint", default="ibm-granite/granite-3.1-1b-a400m-instruct")
parser.add_argument("--vllm", help="the release")
options = parser.parse_args()

key = {"PATCHBAY_API_KEYS": secrets.token_hex()}
command = [*PATCHBAY, "up", options.checkpoint, "--gpu", "cpu", "--name", "model", "--port", "{port}"]
command += ["--vllm", options.vllm] if options.vllm else []
with (
    tempfile.TemporaryDirectory() as scratch,
    running_stack(command, Path(scratch), os.environ | key | {"PATCHBAY_DATA": scratch}) as stack,
):
    stack.wait_for("model is ready")
    print(stack.output.splitlines()[0], flush=True)
    # The SDKs get none of the user's variables, which could hold real keys, a proxy or a tracing endpoint.
    loops = [options.python, Path(__file__).with_name("loops.py"), stack.url, "model", *options.loops]
    status = subprocess.run(loops, env=key | {"PYDANTIC_AI_NO_BANNER": "1"}, check=False).returncode
    stack.press_ctrl_c()
    stack.process.wait()
sys.exit(status)
