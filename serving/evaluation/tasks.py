"""Has lm-eval run a benchmark against a server."""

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
    cut_answers: int
    """How many reached the token limit or the end of the context."""

    def __str__(self) -> str:
        interval = f" ({self.interval[0]:.3f} to {self.interval[1]:.3f})" if self.interval else ""
        samples = f" on {self.samples} samples" if self.samples else ""
        return f"{self.task}, {self.metric}: {self.value:.3f}{interval}{samples}, {self.cut_answers} cut short"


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
            cut = _answer_until_closed(ours, TaskClient(server, max_tokens))
            process.wait(None)
        if not (files := list(Path(scratch).rglob("results*.json"))):
            last_line = process.log_tail().strip().rpartition("\n")[2]
            raise CouldNotTellError(f"lm-eval gave no score: {last_line}")
        return _scores(json.loads(files[0].read_text()), cut)


def _answer_until_closed(lm_eval: Connection, answerer: TaskClient) -> Counter[str]:
    """Returns the number of cut answers in each task."""
    cut: Counter[str] = Counter()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            questions = [TaskPrompt(**each) for each in json.loads(lm_eval.recv_bytes())]
            answers = answerer.answer_all(questions)
            cut.update(question.task for question, answer in zip(questions, answers, strict=True) if answer.is_cut)
            lm_eval.send_bytes(json.dumps([answer.text for answer in answers]).encode())
    return cut


def _scores(results: dict[str, Any], cut: Counter[str]) -> list[Score]:
    def cut_in(task: str) -> int:
        return cut[task] + sum(map(cut_in, results["group_subtasks"].get(task, ())))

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
            scores.append(
                Score(task, key.removesuffix(",none").replace(",", ", "), value, interval, samples, cut_in(task))
            )
    return scores
