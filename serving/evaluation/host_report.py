"""`patchbay report`: runs the preflight check and the probes, starts the engine, and evaluates it."""

import dataclasses
import json
import os
import platform
import re
import tempfile
import time
from collections.abc import Callable, Collection
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from serving.catalog.flags import parse_flags
from serving.catalog.known_answers import KnownAnswer
from serving.catalog.reference_match import reference_for
from serving.catalog.references import Reference
from serving.engine.hardware import Device
from serving.engine.launch import Launch
from serving.engine.temporary_engine import post, temporary_engine
from serving.environments.builder import engine_python
from serving.errors import CouldNotTellError, EngineError, UsageError
from serving.evaluation import responses
from serving.evaluation.checks import EvalTarget
from serving.evaluation.render import result_lines
from serving.evaluation.runner import error_json, evaluate
from serving.evaluation.server import Server
from serving.gateway.api.answers import GuardVerdict, chat_request, judge
from serving.gateway.api.response import EngineResponse
from serving.gateway.api.routes import CHAT
from serving.gateway.wire.addresses import Address
from serving.patching.installation import find_installation
from serving.preflight.check import Check
from serving.preflight.deployment import Deployment
from serving.verify.verification import CLEAN, COULD_NOT_TELL, FAULT, choose_pythons, run_verification

VERDICTS = {CLEAN: "pass", FAULT: "fail", COULD_NOT_TELL: "unknown"}

_LIBRARIES = ("vllm", "vllm-omni", "torch", "transformers", "flashinfer-python")
_SECRET_NAME = re.compile(r"(^|[_-])(token|keys?|secret|password)$", re.IGNORECASE)
# A shorter value would also match harmless text.
_MIN_SECRET_LENGTH = 6


class HostReport:
    """Runs the steps, and writes the file after each, so that a hang or Ctrl-C loses no finished step."""

    def __init__(self, deployment: Deployment, launch: Launch, path: Path, echo: Callable[[str], None]) -> None:
        self._deployment, self._launch, self._path, self._echo = deployment, launch, path, echo
        self._fields: dict[str, Any] = {}

    def run(self, probes: Collection[str] | None, *, sweep: bool) -> int:
        """Run all steps. Return an exit status with the same meaning as that of `patchbay verify`."""
        launch = self._launch
        reference = reference_for(self._deployment.recipe, launch.plan, self._echo)
        self._record(
            format=1,
            verdict="unfinished",
            patchbay=version("vllm-patchbay"),
            host={"platform": platform.platform(), "gpus": [_without_uuid(device) for device in launch.devices]},
            recipe=launch.plan.name,
            command=["vllm", *launch.arguments],
            environment=launch.settings,
        )
        python = engine_python(launch.plan.engine, vllm=launch.plan.vllm)
        installed = (find_installation(python, name) for name in _LIBRARIES)
        self._record(libraries={found.name: found.version for found in installed if found})

        self._echo("Running the preflight check.")
        self._record(check=Check(self._deployment).run().as_json())
        self._echo("Running the probes. On a GPU, the sweep after them takes minutes.")
        verification = run_verification(choose_pythons(python, omni=launch.plan.engine == "omni"), probes, sweep=sweep)
        self._record(verify=verification.to_json())
        statuses = {verification.exit_code, self._start_and_evaluate(python, reference)}

        status = FAULT if FAULT in statuses else max(statuses)
        self._record(verdict=VERDICTS[status])
        check, probes = self._fields["check"]["verdict"], VERDICTS[verification.exit_code]
        evaluated = self._fields.get("eval", {}).get("verdict", "not run")
        self._echo(f"Check: {check}. Probes: {probes}. Eval: {evaluated}. Overall: {VERDICTS[status]}.")
        return status

    def _start_and_evaluate(self, python: Path, reference: Reference | None) -> int:
        self._echo(f"Starting {self._launch.plan.name}.")
        with tempfile.TemporaryDirectory(prefix="patchbay-") as scratch:
            log, started = Path(scratch, "engine.log"), time.monotonic()
            log.touch()
            try:
                with temporary_engine(self._launch, python, log, self._echo):
                    self._record(start_seconds=round(time.monotonic() - started))
                    outcomes = self._check_known_answers()
                    evaluated = self._evaluate(reference)
            except EngineError as error:
                self._echo(str(error))
                self._record(failure=str(error))
                return FAULT
            finally:
                self._record(log=log.read_text(errors="replace").splitlines())
        if outcomes & {"wrong", "degenerate"} or evaluated == "fail":
            return FAULT
        if evaluated == "malformed":
            return COULD_NOT_TELL
        # Most recipes have no reference, and without one an evaluation can fail but never pass.
        return CLEAN if outcomes == {"passed"} or (not outcomes and evaluated == "pass") else COULD_NOT_TELL

    def _evaluate(self, reference: Reference | None) -> str:
        """Return the evaluation's verdict, or "malformed" if a malformed response prevented one."""
        launch, fields = self._launch, self._deployment.recipe.known_answers.request
        server = Server(Address(launch.host, launch.port), launch.api_key, model=launch.plan.name, chat_fields=fields)
        target = EvalTarget(server, reference, has_draft=self._deployment.is_enabled("speculative-config"))
        try:
            evaluation = evaluate(target, lambda name, result: self._echo("\n".join(result_lines(name, result))))
        except CouldNotTellError as error:
            self._echo(str(error))
            self._record(eval=error_json(error))
            return "malformed" if isinstance(error, responses.MalformedResponseError) else "unknown"
        self._record(eval=evaluation.as_json())
        malformed = any(result.summary.startswith(responses.MALFORMED) for result in evaluation.results.values())
        return "malformed" if malformed and evaluation.verdict == "unknown" else evaluation.verdict

    def _check_known_answers(self) -> set[str]:
        known, verdicts = self._deployment.recipe.known_answers, []
        if not known.prompts:
            self._echo("The recipe has no known answers.")
        for prompt in known.prompts:
            request = chat_request(self._launch.plan.name, known, prompt.ask)
            status, body = post(self._launch, CHAT.path, request, responses.MAX_RESPONSE_BYTES)
            verdicts.append(verdict := judge_known_answer(prompt, EngineResponse(status, [], body)))
            self._echo(f"{verdict.outcome}: asked {verdict.asked!r}, got {verdict.said!r}")
            self._record(answers=[each._asdict() for each in verdicts])
        return {verdict.outcome for verdict in verdicts}

    def _record(self, **fields: Any) -> None:
        self._fields |= fields
        text = json.dumps(_redact(self._fields, self._secrets), indent=1)
        try:
            self._path.write_text(text + "\n")
        except OSError as error:
            raise UsageError(f"Cannot write {self._path}: {error.strerror}. Name another file with --output.") from None

    @cached_property
    def _secrets(self) -> list[str]:
        plan = self._launch.plan
        named = [*os.environ.items(), *plan.env.items()]
        named += [(flag.name, value) for flag in parse_flags(plan.flags) for value in flag.values]
        parts = (part.strip() for name, value in named if _SECRET_NAME.search(name) for part in value.split(","))
        return sorted({part for part in parts if len(part) >= _MIN_SECRET_LENGTH}, key=len, reverse=True)


def judge_known_answer(prompt: KnownAnswer, response: EngineResponse) -> GuardVerdict:
    """Like the gateway's guard, but a malformed response is inconclusive instead of wrong."""
    try:
        if response.status == 200:
            responses.decode(CHAT.path, responses.check_size(CHAT.path, response.body), responses.ChatResponse)
    except responses.MalformedResponseError as error:
        return GuardVerdict("inconclusive", prompt.ask, str(error))
    return judge(prompt, response)


def _redact(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {name: _redact(item, secrets) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redact(item, secrets) for item in value]
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, "(hidden)")
    return value


def _without_uuid(device: Device) -> dict[str, Any]:
    return {name: value for name, value in dataclasses.asdict(device).items() if name != "uuid"}
