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
    """The interpreter exited without writing a result."""


def run_in_engine(
    python: Path,
    module: str,
    request: Any,
    *,
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
    meanwhile: Callable[[], None] | None = None,
) -> Any:
    """Call `serving.in_engine.MODULE.answer(request)` under `python`. The request and the result are passed as JSON.

    Nothing is installed or written in that environment, so it can be the user's own. `meanwhile` is called repeatedly
    until the interpreter exits, and disables `timeout`.
    """
    with tempfile.TemporaryDirectory(prefix="patchbay-") as scratch:
        request_file, result_file, log = (Path(scratch, name) for name in ("request.json", "answer.json", "log"))
        request_file.write_text(json.dumps(request))
        command: list[str | Path] = [
            python,
            "-B",
            PACKAGE / "in_engine" / "__main__.py",
            module,
            request_file,
            result_file,
        ]
        environment = interpreter_environment(python, os.environ if env is None else env)
        with ProcessGroup(command, environment | {"TMPDIR": scratch}, log) as process:
            while meanwhile and process.poll() is None:
                meanwhile()
                time.sleep(0.2)
            try:
                outcome = process.describe_exit(process.wait(timeout))
            except subprocess.TimeoutExpired:
                outcome = f"timed out after {timeout:g} s"
        if not result_file.exists():
            raise EngineCrashError(f"{python} {outcome} without a result. Its last output:\n{process.log_tail()}")
        return json.loads(result_file.read_text())
