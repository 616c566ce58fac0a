"""Runs shard checks in the engines. Cases with the same engine and GPU share one import of vLLM."""

import json
import os
import re
import subprocess
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from serving.catalog.plan import presets
from serving.engine.processes import interpreter_environment
from serving.environments.builder import engine_python
from serving.messages.dry_load import LAYER_PARTITION
from serving.preflight.remedies.overlays import PatchOverlays
from serving.preflight.session import gpu_spec
from testkit.checkpoints.published_headers import BUILDERS
from tests.sharding.checkpoints import CONTEXT, small_checkpoint

REPOSITORY = Path(__file__).parents[2]
# The worker sizes its buffers by these.
_FEW_TOKENS = [f"--max-model-len={CONTEXT}", "--max-num-seqs=4", "--max-num-batched-tokens=4096"]


@dataclass(frozen=True)
class Outcome:
    """`backends` lists those whose weights were read `processed`, and those read `as loaded` for lack of a reader."""

    errors: list[str]
    backends: dict[str, list[str]]
    seconds: float


class ShardChecker:
    """Call it with a case to get its Outcome. It checks all cases that share the process. `root` holds checkpoints."""

    def __init__(self, cases, root):
        self._plans, self._root, self._outcomes = {case: case.plan() for case in cases}, root, {}

    def __call__(self, case):
        if case not in self._outcomes:
            self._run([other for other in self._plans if self._process_of(other) == self._process_of(case)])
        return self._outcomes[case]

    def _process_of(self, case):
        plan = self._plans[case]
        return plan.engine, plan.vllm, case.gpu, case.without_patch

    def _job(self, case):
        plan = self._plans[case]
        drafts = [name for name in BUILDERS if any(json.dumps(name) in word for word in plan.flags)]
        folders = {name: str(self._root / re.sub("[/:]", "-", name)) for name in (plan.checkpoint, *drafts)}
        words = plan.flags
        for draft in drafts:
            words = [word.replace(json.dumps(draft), json.dumps(folders[draft])) for word in words]
        return {
            "arguments": [folders[plan.checkpoint], *words, *_FEW_TOKENS],
            # The partition counts the layers of the real model.
            "env": {name: value for name, value in plan.env.items() if name != LAYER_PARTITION},
            "checkpoints": {folder: small_checkpoint(name) for name, folder in folders.items()},
            "bug": case.bug,
        }

    def _run(self, cases):
        plan, without = self._plans[cases[0]], cases[0].without_patch
        python = engine_python(plan.engine, vllm=plan.vllm)
        request = {
            "card": asdict(gpu_spec(plan.gpu)),
            "omni": plan.engine == "omni",
            "jobs": list(map(self._job, cases)),
        }
        with tempfile.TemporaryDirectory() as scratch:
            request_file, result_file, paths = Path(scratch, "request"), Path(scratch, "answer"), [REPOSITORY]
            request_file.write_text(json.dumps(request))
            if without:
                views = PatchOverlays(python)
                paths.append(views.write(Path(scratch, "overlay"), {patch.name for patch in views.patches} - {without}))
            env = interpreter_environment(python, os.environ | presets(plan.gpu, plan.vllm))
            env |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "TMPDIR": scratch, "VLLM_LOGGING_LEVEL": "ERROR"}
            subprocess.run(
                [python, "-B", "-m", "tests.sharding.in_engine", request_file, result_file], env=env, check=True
            )
            for case, outcome in zip(cases, json.loads(result_file.read_text()), strict=True):
                self._outcomes[case] = Outcome(**outcome)
