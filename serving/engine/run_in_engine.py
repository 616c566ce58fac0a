"""Runs a module of `serving.in_engine` under an engine's interpreter."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from serving.catalog.paths import PACKAGE
from serving.engine.processes import ProcessGroup, interpreter_environment
from serving.errors import EngineError


class EngineCrashError(EngineError):
    """The interpreter ended without an answer."""


def run_in_engine(
    python: Path,
    module: str,
    request: Any,
    *,
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
    meanwhile: Callable[[], None] | None = None,
) -> Any:
    """Return what `serving.in_engine.MODULE.answer(request)` returns there. Both travel as JSON.

    Nothing is installed or written in that environment, so it can be anyone's. `meanwhile` is called until the
    interpreter ends, and rules out a timeout.
    """
    with tempfile.TemporaryDirectory(prefix="patchbay-") as scratch:
        asked, answered, log = (Path(scratch, name) for name in ("request.json", "answer.json", "log"))
        asked.write_text(json.dumps(request))
        command: list[str | Path] = [python, "-B", PACKAGE / "in_engine" / "__main__.py", module, asked, answered]
        environment = interpreter_environment(python, os.environ if env is None else env)
        with ProcessGroup(command, environment | {"TMPDIR": scratch}, log) as process:
            while meanwhile and process.poll() is None:
                meanwhile()
                time.sleep(0.2)
            try:
                outcome = process.describe_exit(process.wait(timeout))
            except subprocess.TimeoutExpired:
                outcome = f"was stopped after {timeout:g} s"
        if not answered.exists():
            raise EngineCrashError(f"{python} {outcome} without an answer. Its last output:\n{process.log_tail()}")
        return json.loads(answered.read_text())
