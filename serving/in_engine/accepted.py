"""Lists what a release's `vllm serve` accepts: options, the keys of JSON options, and their choices."""

import argparse
import dataclasses
import enum
import types
import typing
from collections.abc import Iterator
from typing import Any

from serving.in_engine.stand_ins import gpu

# A draft's config also holds whole configs, which vLLM fills in.
_FILLED_IN = ("_model_config", "_parallel_config")


def answer(_request: None) -> list[str]:
    """Each is `OPTION[.KEY...][=CHOICE]`."""
    gpu.install()
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
    accepted, registered = set(), _registered()
    kinds = {field.name: field.type for field in dataclasses.fields(AsyncEngineArgs)} | _json_options()
    for action in parser._actions:
        for name in _long_names(action):
            accepted.add(name)
            if choices := registered.get(action.dest) or action.choices:
                accepted |= {f"{name}={choice}" for choice in choices}
            else:
                accepted |= set(_inside(name, kinds.get(action.dest)))
    return sorted(accepted)


def _long_names(action: argparse.Action) -> list[str]:
    return [word.removeprefix("--").removeprefix("no-") for word in action.option_strings if word.startswith("--")]


def _json_options() -> dict[str, Any]:
    """Those that the command line takes as a plain mapping."""
    from vllm.config import SpeculativeConfig

    return {"speculative_config": SpeculativeConfig}


def _registered() -> dict[str, list[str]]:
    """The choices that the parser leaves to a registry."""
    from vllm.config.speculative import SpeculativeMethod
    from vllm.model_executor import model_loader
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    return {
        "tool_call_parser": ToolParserManager.list_registered(),
        "reasoning_parser": ReasoningParserManager.list_registered(),
        "spec_method": list(typing.get_args(SpeculativeMethod)),
        "quantization": QUANTIZATION_METHODS,
        "load_format": list(model_loader._LOAD_FORMAT_TO_MODEL_LOADER),
    }


def _inside(name: str, kind: Any, depth: int = 2) -> Iterator[str]:
    """The keys and choices of a value of this type."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        yield from (f"{name}={choice}" for choice in arguments)
    elif origin in (typing.Union, types.UnionType, typing.Annotated):
        for member in arguments[:1] if origin is typing.Annotated else arguments:
            yield from _inside(name, member, depth)
    elif isinstance(kind, type) and issubclass(kind, enum.Enum):
        yield from (f"{name}={choice}" for choice in kind.__members__)
    elif dataclasses.is_dataclass(kind):
        for field in dataclasses.fields(kind) if depth else ():
            if field.init and not field.name.startswith("_") and not field.name.endswith(_FILLED_IN):
                yield f"{name}.{field.name}"
                yield from _inside(f"{name}.{field.name}", field.type, depth - 1)
