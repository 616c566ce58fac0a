"""Runs lm-eval benchmarks against a server, and reads their scores."""

import contextlib
import json
import math
import os
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from serving.catalog.paths import CONFIGS
from serving.engine.processes import ProcessGroup, interpreter_environment
from serving.environments.builder import tool_python
from serving.errors import CouldNotTellError
from serving.evaluation.server import Server
from serving.evaluation.task_client import TaskClient, TaskPrompt

_FRACTION_METRICS = ("exact_match", "acc")
_STANDARD_ERRORS_FOR_95 = 1.96


@dataclass(frozen=True)
class Score:
    task: str
    metric: str
    value: float
    interval: tuple[float, float] | None
    """The 95% confidence interval."""
    samples: int | None
    cut_answers: int
    """How many answers reached the token limit or the end of the context."""

    def __str__(self) -> str:
        interval = f" ({self.interval[0]:.3f} to {self.interval[1]:.3f})" if self.interval else ""
        samples = f" on {self.samples} samples" if self.samples else ""
        return f"{self.task}, {self.metric}: {self.value:.3f}{interval}{samples}, {self.cut_answers} truncated"


def run_tasks(server: Server, names: Sequence[str], limit: int | None, max_tokens: int | None = None) -> list[Score]:
    python = tool_python(CONFIGS / "evaluation" / "lm-eval.txt")
    ours, theirs = Pipe()
    model = {"model": server.model, "descriptor": theirs.fileno()}
    with tempfile.TemporaryDirectory(prefix="patchbay-") as scratch, ours, theirs:
        command: list[str | Path] = [python, "-P", Path(__file__).with_name("lm_eval_main.py"), "run"]
        command += ["--model", "patchbay", "--model_args", json.dumps(model), "--apply_chat_template"]
        command += [f"--tasks={','.join(names)}", "--output_path", scratch, *(["--limit", str(limit)] if limit else [])]
        environment = interpreter_environment(python, os.environ)
        with ProcessGroup(command, environment, Path(scratch, "log"), [theirs.fileno()]) as process:
            theirs.close()
            num_truncated = _answer_until_closed(ours, TaskClient(server, max_tokens))
            process.wait(None)
        if not (files := list(Path(scratch).rglob("results*.json"))):
            last_line = process.log_tail().strip().rpartition("\n")[2]
            raise CouldNotTellError(f"lm-eval gave no score: {last_line}")
        return _scores(json.loads(files[0].read_text()), num_truncated)


def _answer_until_closed(lm_eval: Connection, client: TaskClient) -> Counter[str]:
    """Answer lm-eval's prompts until it exits. Return the number of truncated answers in each task."""
    num_truncated: Counter[str] = Counter()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            prompts = [TaskPrompt(**each) for each in json.loads(lm_eval.recv_bytes())]
            answers = client.answer_all(prompts)
            num_truncated.update(
                prompt.task for prompt, answer in zip(prompts, answers, strict=True) if answer.truncated
            )
            lm_eval.send_bytes(json.dumps([answer.text for answer in answers]).encode())
    return num_truncated


def _scores(results: dict[str, Any], num_truncated: Counter[str]) -> list[Score]:
    def truncated_in(task: str) -> int:
        return num_truncated[task] + sum(map(truncated_in, results["group_subtasks"].get(task, ())))

    scores = []
    for task, row in results["results"].items():
        for key, value in row.items():
            metric, _, extraction = key.partition(",")
            if not extraction or metric.endswith("_stderr") or not isinstance(value, int | float):
                continue
            error = row.get(f"{metric}_stderr,{extraction}")
            margin = _STANDARD_ERRORS_FOR_95 * error if isinstance(error, float) else None
            lowest, highest = (0, 1) if metric.startswith(_FRACTION_METRICS) else (-math.inf, math.inf)
            interval = None if margin is None else (max(value - margin, lowest), min(value + margin, highest))
            samples = int(results["n-samples"].get(task, {}).get("effective", 0)) or None
            scores.append(
                Score(task, key.removesuffix(",none").replace(",", ", "), value, interval, samples, truncated_in(task))
            )
    return scores
