"""Has lm-eval run a benchmark against a server."""

import json
import math
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from serving.catalog.paths import CONFIGS
from serving.engine.processes import ProcessGroup, interpreter_environment
from serving.environments.building import tool_python
from serving.errors import CouldNotTellError
from serving.evaluation.server import CHAT, Server

_STREAMS = 32
_SHARES = ("exact_match", "acc")
_STANDARD_ERRORS_FOR_95 = 1.96


@dataclass(frozen=True)
class Score:
    task: str
    metric: str
    value: float
    interval: tuple[float, float] | None
    """It holds the true score 95 times in 100."""
    samples: int | None

    def __str__(self) -> str:
        interval = f" ({self.interval[0]:.3f} to {self.interval[1]:.3f})" if self.interval else ""
        samples = f" on {self.samples} samples" if self.samples else ""
        return f"{self.task}, {self.metric}: {self.value:.3f}{interval}{samples}"


def run_tasks(server: Server, names: Sequence[str], limit: int | None) -> list[Score]:
    python = tool_python(CONFIGS / "evaluation" / "lm-eval.txt")
    model = {"model": server.model, "base_url": f"{server.address}{CHAT}", "num_concurrent": _STREAMS, "timeout": 900}
    with tempfile.TemporaryDirectory(prefix="patchbay-") as scratch:
        command: list[str | Path] = [python, "-P", "-m", "lm_eval", "run", "--model", "local-chat-completions"]
        command += ["--model_args", json.dumps(model), "--apply_chat_template", f"--tasks={','.join(names)}"]
        command += ["--output_path", scratch, *(["--limit", str(limit)] if limit else [])]
        if server.chat_fields:
            command += ["--gen_kwargs", json.dumps(dict(server.chat_fields))]
        # The user's key for OpenAI is not for this server.
        environment = interpreter_environment(python, os.environ | {"OPENAI_API_KEY": server.key or "none"})
        with ProcessGroup(command, environment, Path(scratch, "log")) as process:
            process.wait(None)
        if not (files := list(Path(scratch).rglob("results*.json"))):
            raise CouldNotTellError(f"lm-eval gave no score: {process.log_tail().strip().splitlines()[-1]}")
        return _scores(json.loads(files[0].read_text()))


def _scores(results: dict[str, dict[str, dict[str, float]]]) -> list[Score]:
    scores = []
    for task, row in results["results"].items():
        for key, value in row.items():
            metric, _, extraction = key.partition(",")
            if not extraction or metric.endswith("_stderr") or not isinstance(value, int | float):
                continue
            error = row.get(f"{metric}_stderr,{extraction}")
            reach = _STANDARD_ERRORS_FOR_95 * error if isinstance(error, float) else None
            least, most = (0, 1) if metric.startswith(_SHARES) else (-math.inf, math.inf)
            interval = None if reach is None else (max(value - reach, least), min(value + reach, most))
            samples = int(results["n-samples"].get(task, {}).get("effective", 0)) or None
            scores.append(Score(task, key.removesuffix(",none").replace(",", ", "), value, interval, samples))
    return scores
