"""Runs the walkthrough in docs/gateway.md, with a fake engine in place of `patchbay serve`."""

import asyncio
import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

from serving.engine.ports import reserved_port
from tests.gateway.fake_engine import FakeEngine, says

PAGE = Path(__file__).parents[1] / "docs" / "gateway.md"
WALKTHROUGH = PAGE.read_text().partition("\n## Run a gateway by hand\n")[2].partition("\n## ")[0]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("PATCHBAY_")} | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
}


async def run(line, folder):
    options = {"cwd": folder, "env": ENVIRONMENT, "capture_output": True, "text": True}
    return await asyncio.to_thread(subprocess.run, ["bash", "-c", line], **options)


async def test_the_gateway_walkthrough_runs_as_written(tmp_path):
    async with contextlib.AsyncExitStack() as stack, asyncio.timeout(120):
        ports = {written: stack.enter_context(reserved_port()) for written in ("8000", "8101")}
        page = re.sub("|".join(ports), lambda match: str(ports[match[0]]), WALKTHROUGH)
        for kind, block in FENCE.findall(page):
            first, _, rest = block.partition("\n")
            if kind == "yaml":
                (tmp_path / first.removeprefix("# ")).write_text(block)
            elif kind == "console":
                while (await run(first.removeprefix("$ "), tmp_path)).stdout != rest:
                    await asyncio.sleep(0.2)
            else:
                for line in block.replace("\\\n", "").splitlines():
                    await follow(line, tmp_path, stack)
        models = f"curl -f http://127.0.0.1:{ports['8000']}/v1/models -H 'Authorization: Bearer sk-%s'"
        while (await run(models % "first", tmp_path)).returncode == 0:
            await asyncio.sleep(0.2)
        assert "demo" in (await run(models % "second", tmp_path)).stdout


async def follow(line, folder, stack):
    if line.startswith("patchbay serve demo --port "):
        engine = await FakeEngine(int(line.split()[-1])).start()
        engine.probe = says("Paris and Tokyo")
        stack.push_async_callback(engine.kill)
    elif line.startswith("patchbay gateway "):
        gateway = stack.enter_context(subprocess.Popen(["bash", "-c", f"exec {line}"], cwd=folder, env=ENVIRONMENT))
        stack.callback(gateway.kill)
    else:
        result = await run(line, folder)
        assert result.returncode == 0, f"{line}\n{result.stderr}"
