"""Parses flags and environment variables with vLLM's own parser, into one VllmConfig for each stage."""

import argparse
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, NoReturn

from vllm import envs
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.launchers.launcher import validate_api_server_args
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.usage.usage_lib import UsageContext

from serving.in_engine.fake_gpu.meta import NotSimulatedError
from serving.messages.dry_load import Problem

# Set by upstream images, read by vllm-omni without a declaration, or injected by Kubernetes for a Service.
_IGNORED_VARIABLES = re.compile(r"VLLM_(BUILD_|IMAGE_TAG|OMNI_)|.*_(SERVICE_(HOST|PORT)|PORT_\d+_(TCP|UDP))")


@dataclass
class StageConfig:
    config: Any
    number: int | None = None
    devices: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)


class CommandLine:
    def __init__(self, *, omni: bool) -> None:
        if omni:
            from vllm_omni.entrypoints.cli.serve import OmniServeCommand as Command
            from vllm_omni.utils.tracking_parser import TrackingArgumentParser as Parser
        else:
            from vllm.entrypoints.cli.serve import ServeSubcommand as Command
            from vllm.utils.argparse_utils import FlexibleArgumentParser as Parser
        self._omni = omni
        self._command = Command()
        self._parser = Parser()
        serve = self._command.subparser_init(self._parser.add_subparsers(dest="subparser"))
        self._flags = list(serve._option_string_actions)

    def parse(self, arguments: list[str]) -> tuple[Any, list[Problem]]:
        def raise_error(_: object, message: str) -> NoReturn:
            raise ValueError(message)

        argparse.ArgumentParser.error = raise_error  # type: ignore[method-assign,assignment]
        try:
            parsed = self._parser.parse_args(["serve", *arguments])
            self._command.validate(parsed)
            _validate_parsers(parsed)
        except (ValueError, TypeError, KeyError, OSError) as error:
            return None, self._flag_problems(error.args[0] if isinstance(error, KeyError) else str(error))
        parsed.model = parsed.model_tag
        return parsed, []

    def _flag_problems(self, message: str) -> list[Problem]:
        unknown = re.findall(r" (--?[A-Za-z][\w-]*)", message) if message.startswith("unrecognized arguments") else []
        return [
            Problem(
                kind="flag", message=f"vLLM has no flag {flag}.", subject=flag, suggestion=_nearest(flag, self._flags)
            )
            for flag in unknown
        ] or [Problem(kind="flag", message=f"vLLM rejects the flags: {message}")]

    def stages(self, parsed: Any) -> list[StageConfig]:
        if self._omni:
            return list(_omni_stages(parsed))
        return [StageConfig(AsyncEngineArgs.from_cli_args(parsed).create_engine_config(UsageContext.OPENAI_API_SERVER))]


def unknown_variables() -> list[Problem]:
    known = list(envs.environment_variables)
    return [
        Problem(
            kind="variable",
            severity="warning",
            message=f"vLLM has no variable {name}, and ignores it.",
            subject=name,
            suggestion=_nearest(name, known),
        )
        for name in sorted(os.environ)
        if name.startswith("VLLM_") and name not in known and not _IGNORED_VARIABLES.match(name)
    ]


def _nearest(name: str, known: list[str]) -> str | None:
    return next(iter(get_close_matches(name, known, n=1, cutoff=0.8)), None)


def _validate_parsers(parsed: Any) -> None:
    if parsed.tool_parser_plugin:
        ToolParserManager.import_tool_parser(parsed.tool_parser_plugin)
    if parsed.reasoning_parser_plugin:
        ReasoningParserManager.import_reasoning_parser(parsed.reasoning_parser_plugin)
    # vLLM copies this flag later, and would reject an unknown name only when it loads the tokenizer.
    if parsed.reasoning_parser:
        parsed.structured_outputs_config.reasoning_parser = parsed.reasoning_parser
    validate_api_server_args(parsed)


def _omni_stages(parsed: Any) -> Iterator[StageConfig]:
    from vllm_omni.engine.stage_init_utils import compute_replica_layout, load_omni_transfer_config_for_model
    from vllm_omni.entrypoints.cli.serve import _build_multi_api_stage_runtime

    runtime = _build_multi_api_stage_runtime(parsed, 1)
    transfers = load_omni_transfer_config_for_model(runtime._model, runtime._config_path)
    for plan in runtime._build_logical_stage_init_plans(transfers, *compute_replica_layout(runtime._stage_configs)):
        replica = plan.replicas[0]
        if replica.stage_vllm_config is None:
            raise NotSimulatedError(f"stage {plan.stage_id} is a diffusion model, which vLLM does not load")
        placed = [replica.stage_cfg.runtime_config for replica in plan.replicas]
        devices = [device.strip() for position in placed for device in str(position.devices or 0).split(",")]
        env = {name: str(value) for name, value in (placed[0].env or {}).items()}
        yield StageConfig(replica.stage_vllm_config, plan.stage_id, devices, env)
