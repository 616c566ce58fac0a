"""Runs `patchbay check` in this process, and shares one import of vLLM for each engine and GPU between checks."""

import os
import tempfile
from contextlib import ExitStack, nullcontext
from pathlib import Path

from serving.catalog.gpus import find_gpu
from serving.catalog.plan import Overrides, presets
from serving.preflight.check import Check, open_session
from serving.preflight.deployment import Deployment, recipe_for
from serving.preflight.session import Session
from serving.preflight.terminal import render
from testkit.remedies import apply_steps, printed_steps


class CheckRunner(ExitStack):
    """`options` are passed to `Check`."""

    def __init__(self, **options):
        super().__init__()
        self._options = options
        self._sessions = {}

    def _shared_session(self, engine, deployment, without):
        if engine.overlay:
            return open_session(engine, deployment, without)
        key = (engine, deployment.gpu.card, tuple(without))
        if key not in self._sessions:
            environment = os.environ | presets(deployment.gpu, deployment.plan.vllm)
            self._sessions[key] = self.enter_context(Session(engine, deployment.gpu, environment, without))
        return nullcontext(self._sessions[key])

    def prepare(self, target, *flags, gpu="h200", stock=False, without=(), options=None, **overrides):
        settings = Overrides(flags=flags, environment=dict(os.environ), **overrides)
        recipe = recipe_for(str(target), settings)
        deployment = Deployment(
            reference=str(target), recipe=recipe, gpu=find_gpu(gpu), gpu_spelling=gpu, overrides=settings
        )
        options = self._options | (options or {})
        return Check(deployment, stock=stock, without=without, sessions=self._shared_session, **options)

    def __call__(self, target, *flags, **settings):
        """Runs a check and returns its report. If that prints a remedy, asserts that the remedy passes."""
        report = self.prepare(target, *flags, **settings).run()
        if after := self.check_after_remedy(report, target, *flags, **settings):
            assert after.verdict == "pass", f"{render(report)}\n\nAfter that remedy:\n\n{render(after)}"
        return report

    def check_after_remedy(self, report, target, *flags, **settings):
        """Applies the printed remedy and checks again. Returns None if the report has no remedy to paste."""
        if not (steps := printed_steps(report)):
            return None
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(scratch, Path(report.checkpoint).name)
            if command := apply_steps(steps, report.checkpoint, copy):
                target, *flags = command[command.index("serve") + 1 :]
                settings.pop("gpu_count", None)
                if command[0] == "patchbay":
                    options, flags = _options_and_flags(flags)
                    settings |= options
            if any(copy.iterdir()):
                settings["checkpoint"] = str(copy)
            return self.prepare(target, *flags, **settings).run()


def _options_and_flags(words):
    end = words.index("--") if "--" in words else len(words)
    options = {name[2:].replace("-", "_"): value for name, value in zip(words[:end:2], words[1:end:2], strict=True)}
    return options | {"gpu_count": int(options.get("gpu_count", 0)) or None}, words[end + 1 :]
